//! Deciding, file by file, what of a host folder goes in.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, FileType};

use super::filter::{Scope, Start, UserFilter};
use super::git::{self, Repository};
use super::sink::{self, MAX_DEPTH, Opened, Sink};
use super::{Copied, Source, secrets, warning};
use crate::api::{Error, Result};

pub fn copy<'a>(source: &'a Source, sink: Sink<'a>) -> Result<Copied> {
    let folder = &source.folder;
    let top = Dir::open_ambient_dir(folder, cap_std::ambient_authority()).map_err(|error| {
        Error::denied(format!("cannot read {}: {error}. Check its permissions", folder.display()))
    })?;
    let filter = UserFilter::new(source);
    let Start { mut scope, ignored, warning: no_history } = Start::of(source, &filter)?;
    let copied = Copied { warnings: Vec::from_iter(no_history), withheld: Vec::new() };
    let mut walk = Walk { source, sink, filter, secrets: Vec::new(), unreadable: Vec::new(), copied };
    walk.folder(&top, Path::new(""), &mut scope, ignored)?;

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

struct Walk<'a> {
    source: &'a Source,
    sink: Sink<'a>,
    filter: UserFilter,
    secrets: Vec<PathBuf>,
    unreadable: Vec<PathBuf>,
    copied: Copied,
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
    /// Copies what a folder holds. In an `ignored` one, only what is tracked or included goes in.
    fn folder(&mut self, folder: &Dir, path: &Path, scope: &mut Scope, ignored: bool) -> Result<()> {
        let host = self.source.folder.join(path);
        if folder.symlink_metadata(git::FOLDER).is_err() {
            return self.children(folder, path, scope, ignored);
        }
        let repository = match Repository::open(&host, self.source) {
            Ok(repository) => repository,
            Err(cause) => {
                let dot_git = path.join(git::FOLDER);
                let warning = format!(
                    "{} was left out, so only .gitignore files were obeyed: {cause}",
                    dot_git.display()
                );
                self.copied.warnings.push(warning);
                return self.children(folder, path, scope, ignored);
            }
        };
        self.copied.warnings.extend(repository.copy(&path.join(git::FOLDER), &mut self.sink)?);
        let mut scope = Scope::of(&repository, &host);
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
        if let Ok(file) = own_ignores {
            scope.add_ignore_file(&self.source.folder.join(path), &file.start);
        }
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
        if self.source.own_paths.contains(&host) || self.filter.excludes(&host, is_folder) {
            return Err(Skip::Unwanted);
        }
        let included = self.filter.includes(&host, is_folder);
        let ignored = !included && (in_ignored || scope.ignores(&host, is_folder));
        let is_tracked = scope.tracked_under(&host).next().is_some();
        if ignored && !is_tracked && !(is_folder && self.filter.includes_under(&host)) {
            return Err(Skip::Unwanted);
        }
        // Including a folder does not bring the secrets in it: each must be named itself.
        let named = self.filter.names(&host, is_folder);
        // A git folder under another name has its logins and hooks all the same. A tracked one is test data.
        let is_stray_repository = is_folder && !is_tracked && git::is_git_folder(&host);
        if !named && (is_stray_repository || secrets::has_secret_name(path, is_folder)) {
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
}
