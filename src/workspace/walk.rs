//! Deciding, file by file, what of a host folder goes in.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, FileType};
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::git::{self, Repository};
use super::sink::{self, MAX_DEPTH, Opened, Sink};
use super::{Copied, Source, secrets, warning};
use crate::api::{Error, Result};

pub fn copy<'a>(source: &'a Source, sink: Sink<'a>) -> Result<Copied> {
    let folder = &source.folder;
    let top = Dir::open_ambient_dir(folder, cap_std::ambient_authority()).map_err(|error| {
        Error::denied(format!("cannot read {}: {error}. Check its permissions", folder.display()))
    })?;
    let mut walk = Walk {
        source,
        sink,
        exclude: patterns(folder, source.policy.exclude.iter().map(String::as_str)),
        include: patterns(folder, source.policy.include.iter().map(String::as_str)),
        secrets: Vec::new(),
        unreadable: Vec::new(),
        copied: Copied::default(),
    };
    let mut scope = walk.enclosing_scope();
    walk.folder(&top, Path::new(""), &mut scope, false)?;

    let Walk { secrets, unreadable, mut copied, .. } = walk;
    let withheld: Vec<_> =
        copied.withheld.iter().flat_map(|(top, files)| files.iter().map(|file| top.join(file))).collect();
    copied.warnings.extend(
        [
            warning(&secrets, "left out as secrets", "The user can name any of them in workspace.include"),
            warning(&withheld, "left out, but tracked by git", "The history still holds their content"),
            warning(
                &unreadable,
                "left out because they cannot be read",
                "Check their permissions on the host",
            ),
        ]
        .into_iter()
        .flatten(),
    );
    Ok(copied)
}

/// A line that is no valid pattern matches nothing, as in git.
fn patterns<'a>(base: &Path, lines: impl IntoIterator<Item = &'a str>) -> Gitignore {
    let mut builder = GitignoreBuilder::new(base);
    for line in lines {
        let _ = builder.add_line(None, line);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

fn ignore_file(base: &Path, content: &[u8]) -> Gitignore {
    patterns(base, String::from_utf8_lossy(content).trim_start_matches('\u{feff}').lines())
}

struct Walk<'a> {
    source: &'a Source,
    sink: Sink<'a>,
    exclude: Gitignore,
    include: Gitignore,
    secrets: Vec<PathBuf>,
    unreadable: Vec<PathBuf>,
    copied: Copied,
}

/// What one repository, or the lack of one, says about the files in it. Paths are the host's.
#[derive(Default)]
struct Scope {
    /// Outermost first. The innermost that has an opinion decides.
    ignores: Vec<Gitignore>,
    tracked: BTreeSet<PathBuf>,
    withheld: Vec<PathBuf>,
}

impl Scope {
    fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let mut opinions = self.ignores.iter().rev().map(|ignore| ignore.matched(path, is_folder));
        opinions.find(|opinion| !opinion.is_none()).is_some_and(|opinion| opinion.is_ignore())
    }

    fn tracked_under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        self.tracked.range(path.to_owned()..).take_while(move |tracked| tracked.starts_with(path))
    }

    fn withhold(&mut self, path: &Path) {
        let tracked: Vec<_> = self.tracked_under(path).cloned().collect();
        self.withheld.extend(tracked);
    }
}

/// Why an entry stays out.
enum Skip {
    Unwanted,
    Secret,
    Unreadable,
    /// The whole copy has failed.
    Fatal(Error),
}

impl From<io::Error> for Skip {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::Unwanted } else { Self::Unreadable }
    }
}

impl From<Error> for Skip {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Walk<'_> {
    /// A folder inside a larger repository obeys that repository's ignore files, but gets none of its
    /// history, which holds more than the user allowed.
    fn enclosing_scope(&mut self) -> Scope {
        let folder = &self.source.folder;
        let top =
            folder.ancestors().find(|above| above.join(git::FOLDER).exists()).filter(|top| top != folder);
        let Some((top, Ok(repository))) = top.map(|top| (top, Repository::open(top, &self.source.caller)))
        else {
            return Scope::default();
        };
        let mut scope = Self::scope_of(&repository, top);
        if scope.tracked_under(folder).next().is_none() {
            return Scope::default();
        }
        let above: Vec<_> = folder.ancestors().skip(1).take_while(|above| above.starts_with(top)).collect();
        for above in above.into_iter().rev() {
            scope
                .ignores
                .extend(std::fs::read(above.join(".gitignore")).map(|content| ignore_file(above, &content)));
        }
        self.copied.warnings.push(format!(
            "the copy has no git history, because its repository begins above it, at {}",
            top.display()
        ));
        scope
    }

    fn scope_of(repository: &Repository, top: &Path) -> Scope {
        Scope {
            ignores: repository.ignore_files().map(|content| ignore_file(top, &content)).collect(),
            tracked: repository.tracked.iter().map(|file| top.join(file)).collect(),
            withheld: Vec::new(),
        }
    }

    /// Copies what a folder holds. In an `ignored` one, only what is tracked or included goes in.
    fn folder(&mut self, folder: &Dir, path: &Path, scope: &mut Scope, ignored: bool) -> Result<()> {
        let host = self.source.folder.join(path);
        if folder.symlink_metadata(git::FOLDER).is_err() {
            return self.children(folder, path, scope, ignored);
        }
        let repository = match Repository::open(&host, &self.source.caller) {
            Ok(repository) => repository,
            Err(cause) => {
                self.copied
                    .warnings
                    .push(format!("{} was left out: {cause}", path.join(git::FOLDER).display()));
                return self.children(folder, path, scope, ignored);
            }
        };
        self.copied.warnings.extend(repository.copy(&path.join(git::FOLDER), &mut self.sink)?);
        let mut scope = Self::scope_of(&repository, &host);
        self.children(folder, path, &mut scope, false)?;
        let withheld: Vec<_> =
            scope.withheld.iter().flat_map(|file| file.strip_prefix(&host)).map(Path::to_owned).collect();
        if !withheld.is_empty() {
            self.copied.withheld.push((path.to_owned(), withheld));
        }
        Ok(())
    }

    fn children(&mut self, folder: &Dir, path: &Path, scope: &mut Scope, ignored: bool) -> Result<()> {
        let Ok(children) = sink::children(folder) else {
            self.unreadable.push(path.to_owned());
            return Ok(());
        };
        let outer_ignores = scope.ignores.len();
        let own_ignores = Opened::new(folder, ".gitignore");
        scope
            .ignores
            .extend(own_ignores.map(|file| ignore_file(&self.source.folder.join(path), &file.start)));
        for (name, kind) in children.into_iter().filter(|(name, _)| name != git::FOLDER) {
            let path = path.join(&name);
            let Err(skip) = self.child(folder, &name, kind, &path, scope, ignored) else { continue };
            scope.withhold(&self.source.folder.join(&path));
            match skip {
                Skip::Unwanted => {}
                Skip::Secret => self.secrets.push(path),
                Skip::Unreadable => self.unreadable.push(path),
                Skip::Fatal(error) => return Err(error),
            }
        }
        scope.ignores.truncate(outer_ignores);
        Ok(())
    }

    fn child(
        &mut self,
        folder: &Dir,
        name: &OsStr,
        kind: FileType,
        path: &Path,
        scope: &mut Scope,
        in_ignored: bool,
    ) -> std::result::Result<(), Skip> {
        let (host, is_folder) = (self.source.folder.join(path), kind.is_dir());
        if self.source.own_paths.contains(&host) || self.exclude.matched(&host, is_folder).is_ignore() {
            return Err(Skip::Unwanted);
        }
        let included = self.include.matched_path_or_any_parents(&host, is_folder).is_ignore();
        let ignored = !included && (in_ignored || scope.ignores(&host, is_folder));
        if ignored
            && scope.tracked_under(&host).next().is_none()
            && !(is_folder && self.include_lies_under(path))
        {
            return Err(Skip::Unwanted);
        }
        // Including a folder does not bring the secrets in it: each must be named itself.
        let named = self.include.matched(&host, is_folder).is_ignore();
        if !named && secrets::has_secret_name(name.as_ref(), is_folder) {
            return Err(Skip::Secret);
        }

        if is_folder {
            if path.components().count() > MAX_DEPTH {
                return Err(Skip::Unreadable);
            }
            let child = folder.open_dir_nofollow(name)?;
            self.sink.folder(path, &child.dir_metadata()?)?;
            self.folder(&child, path, scope, ignored)?;
        } else if kind.is_symlink() {
            self.sink.symlink(
                path,
                folder.read_link_contents(name)?.into(),
                &folder.symlink_metadata(name)?,
            )?;
        } else if kind.is_file() {
            let file = Opened::new(folder, name)?;
            if !named
                && secrets::has_secret_content(
                    name.as_ref(),
                    &file.start[..file.start.len().min(secrets::SNIFFED)],
                )
            {
                return Err(Skip::Secret);
            }
            self.sink.file(path, file)?;
        }
        Ok(())
    }

    /// Whether an `include` pattern spells out a path through this folder.
    fn include_lies_under(&self, folder: &Path) -> bool {
        self.source
            .policy
            .include
            .iter()
            .any(|pattern| Path::new(pattern.trim_start_matches('/')).starts_with(folder))
    }
}
