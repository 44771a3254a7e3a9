//! What the user's patterns and git's ignore files say about a host path.
//!
//! The caller chooses the folder to copy, so no answer here may depend on where the copy begins: naming a
//! subfolder must not get round a pattern.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gix_glob::pattern::Case;
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::Source;
use super::attributes::{self, Attributes};
use super::git::{self, Repository};
use super::ignore_file::IgnoreFile;
use super::intake::Witness;
use crate::api::{Error, Result};
use crate::policy::secrets;

/// A line that is no valid pattern matches nothing, as in git. If the rest are too much to compile,
/// `at_most` stands in for them, so that no more goes in than would have.
fn patterns(base: &Path, lines: impl IntoIterator<Item = impl AsRef<str>>, at_most: &str) -> Gitignore {
    let build = |lines: &mut dyn Iterator<Item = &str>| {
        let mut builder = GitignoreBuilder::new(base);
        lines.for_each(|line| drop(builder.add_line(None, line)));
        builder.build()
    };
    let lines = Vec::from_iter(lines);
    build(&mut lines.iter().map(AsRef::as_ref))
        .or_else(|_| build(&mut [at_most].into_iter()))
        .unwrap_or_else(|_| Gitignore::empty())
}

/// `workspace.exclude` and `workspace.include`.
pub struct UserFilter {
    exclude: Gitignore,
    include: Gitignore,
    /// Each `include` pattern as a host path.
    included_paths: Vec<PathBuf>,
}

impl UserFilter {
    pub fn new(source: &Source) -> Self {
        let policy = &source.policy;
        // Matched against the whole host path and at any depth, so it errs towards leaving out.
        let anywhere = |pattern| {
            format!("**/{}", source.caller.expand(pattern).to_string_lossy().trim_start_matches('/'))
        };
        let mut below_root = source.folder.ancestors().take_while(|above| above.starts_with(source.root()));
        let top = below_root.find(|above| git::has_repository(above)).unwrap_or(source.root());
        Self {
            exclude: patterns(Path::new("/"), policy.exclude.iter().map(anywhere), "*"),
            include: patterns(top, &policy.include, ""),
            included_paths: policy
                .include
                .iter()
                .map(|pattern| top.join(pattern.trim_start_matches('/')))
                .collect(),
        }
    }

    pub fn excludes(&self, path: &Path, is_folder: bool) -> bool {
        self.exclude.matched(path, is_folder).is_ignore()
    }

    pub fn includes(&self, path: &Path, is_folder: bool) -> bool {
        self.include.matched_path_or_any_parents(path, is_folder).is_ignore()
    }

    /// Whether an `include` pattern spells out a path through this folder.
    pub fn includes_under(&self, folder: &Path) -> bool {
        self.included_paths.iter().any(|path| path.starts_with(folder))
    }

    /// Whether an `include` pattern is about this very name, and not just about all that a folder holds.
    pub fn names(&self, path: &Path, is_folder: bool) -> bool {
        let Match::Ignore(pattern) = self.include.matched(path, is_folder) else { return false };
        let last = pattern.original().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        last.contains(char::is_alphanumeric)
    }
}

/// What one repository, or the lack of one, says about the files in it.
#[derive(Clone, Default)]
pub struct Scope {
    /// Outermost first. The innermost that has an opinion decides.
    ignores: Vec<Arc<IgnoreFile>>,
    pub attributes: Attributes,
    case: Case,
    pub repository: Option<Arc<Repository>>,
}

impl Scope {
    pub fn of(repository: &Arc<Repository>) -> Self {
        let mut scope = Self {
            ignores: Vec::new(),
            attributes: repository.attributes.clone(),
            case: if repository.config.ignores_case() { Case::Fold } else { Case::Sensitive },
            repository: Some(repository.clone()),
        };
        repository.ignore_files.iter().for_each(|content| scope.add_ignore_file(&repository.top, content));
        scope
    }

    pub fn add_ignore_file(&mut self, folder: &Path, content: &[u8]) {
        self.ignores.push(IgnoreFile::parse(folder, content).into());
    }

    /// An empty scope that treats case as this one does.
    pub fn without_rules(&self) -> Self {
        Self { case: self.case, ..Self::default() }
    }

    pub fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        self.ignores.iter().rev().find_map(|file| file.ignores(path, is_folder, self.case)).unwrap_or(false)
    }

    pub fn filter(&self, file: &Path) -> Option<&str> {
        self.attributes.filter(file, self.case)
    }

    /// The filter that would encrypt this file in a commit, as git-crypt's does.
    pub fn encrypting_filter(&self, file: &Path) -> Option<&str> {
        let config = self.repository.as_ref().map(|repository| &repository.config);
        self.filter(file).filter(|filter| attributes::encrypts(filter, config))
    }

    /// Whether git encrypts this file, or the file that its name says it is a copy of.
    pub fn is_decrypted(&self, file: &Path) -> bool {
        let is_copy = || {
            let original = file.with_file_name(secrets::name_before_copying(file));
            original != file && self.encrypting_filter(&original).is_some()
        };
        self.attributes.filters().next().is_some() && (self.encrypting_filter(file).is_some() || is_copy())
    }

    pub fn tracked_under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.repository.iter().flat_map(|repository| repository.tracked_under(path))
    }
}

/// How things stand at the folder to copy, given all that lies above it.
#[derive(Default)]
pub struct Start {
    pub scope: Scope,
    pub ignored: bool,
    /// Unlike `ignored`, it holds even if `workspace.include` names the folder.
    pub is_ignored_by_git: bool,
    pub warning: Option<String>,
    witnesses: Vec<Witness>,
}

impl Start {
    pub fn is_current(&self) -> bool {
        self.witnesses.iter().all(Witness::holds)
            && self.scope.repository.iter().all(|outer| outer.is_current())
    }

    pub fn of(source: &Source, filter: &UserFilter) -> Result<Self> {
        let (folder, root) = (source.folder.as_path(), source.root());
        let refuse = |why| {
            Err(Error::denied(format!(
                "{} is not copied: {why}. Name the project's own folder",
                folder.display()
            )))
        };
        if folder.ancestors().take_while(|above| *above != root).any(|above| filter.excludes(above, true)) {
            return refuse("the user's workspace.exclude leaves it out");
        }
        // A repository at the home folder holds settings, and says nothing of the projects below it.
        let mut outward = folder.ancestors().take_while(|above| !source.caller.home.starts_with(above));
        let top = outward.find(|above| git::has_repository(above) || git::is_git_folder(above));
        let mut start = Self::default();
        match top {
            Some(top) if !git::has_repository(top) => return refuse("it is part of git's own folder"),
            Some(top) if top == folder => return Ok(start),
            Some(top) => match Repository::open(top, source) {
                Ok(repository) => start.scope = Scope::of(&repository.into()),
                Err(cause) => {
                    start.warning = Some(format!(
                        "the copy has no git history, because {} cannot be used: {cause}",
                        top.join(git::FOLDER).display()
                    ));
                }
            },
            None => {}
        }

        let steps: Vec<_> =
            folder.ancestors().take_while(|above| above.starts_with(top.unwrap_or(root))).collect();
        let rule_files =
            |above: &&Path| [".gitignore", attributes::FILE].map(|name| Witness::of(above.join(name)));
        let witnesses = steps.iter().skip(1).flat_map(rule_files).collect();
        for pair in steps.windows(2).rev() {
            let (child, parent) = (pair[0], pair[1]);
            start
                .scope
                .add_ignore_file(parent, &git::read_rules(&parent.join(".gitignore")).unwrap_or_default());
            start
                .scope
                .attributes
                .add_file(parent, &git::read_rules(&parent.join(attributes::FILE)).unwrap_or_default());
            start.ignored |= start.scope.ignores(child, true);
            // The user has opened an ignored folder as a project of its own.
            if start.ignored && root.starts_with(child) {
                start = Self::default();
            }
        }
        start.is_ignored_by_git = start.ignored;
        start.ignored = start.ignored && !filter.includes(folder, true);
        if start.ignored
            && start.scope.tracked_under(folder).next().is_none()
            && !filter.includes_under(folder)
        {
            return refuse("git ignores it, and workspace.include does not name it");
        }
        Ok(Self { witnesses, ..start })
    }
}
