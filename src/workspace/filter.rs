//! Decides what the user's patterns and git's ignore files say about a host path.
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
use super::git_config;
use super::host_file::{self, CachedStat};
use super::ignore_file::IgnoreFile;
use crate::api::{Error, Result};
use crate::policy::secrets;

/// Compiles patterns. A line that is no valid pattern matches nothing, as in git. If the rest are too much to compile,
/// `fallback` stands in for them, so that no more goes in than would have.
fn patterns(base: &Path, lines: impl IntoIterator<Item = impl AsRef<str>>, fallback: &str) -> Gitignore {
    let build = |lines: &mut dyn Iterator<Item = &str>| {
        let mut builder = GitignoreBuilder::new(base);
        for line in lines {
            builder.add_line(None, line).ok();
        }
        builder.build()
    };
    let lines = Vec::from_iter(lines);
    build(&mut lines.iter().map(AsRef::as_ref))
        .or_else(|_| build(&mut [fallback].into_iter()))
        .unwrap_or_else(|_| Gitignore::empty())
}

/// The user's `workspace.exclude` and `workspace.include` patterns.
pub struct UserFilter {
    exclude: Gitignore,
    include: Gitignore,
    /// Each `include` pattern as a host path.
    included_paths: Vec<PathBuf>,
}

impl UserFilter {
    pub fn new(source: &Source) -> Self {
        let policy = &source.policy;
        // A pattern is matched against the whole host path and at any depth, so it errs towards leaving out.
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

    /// Returns whether an `include` pattern spells out a path through this folder.
    pub fn includes_under(&self, folder: &Path) -> bool {
        self.included_paths.iter().any(|path| path.starts_with(folder))
    }

    /// Returns whether an `include` pattern is about this very name, and not just about all that a folder holds.
    pub fn names(&self, path: &Path, is_folder: bool) -> bool {
        let Match::Ignore(pattern) = self.include.matched(path, is_folder) else { return false };
        let last = pattern.original().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        last.contains(char::is_alphanumeric)
    }
}

/// What one repository, or the lack of one, says about the files in it.
#[derive(Clone, Default)]
pub struct Scope {
    /// The ignore files, outermost first. The innermost file with a matching pattern decides.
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
        for content in &repository.ignore_files {
            scope.add_ignore_file(&repository.top, content);
        }
        scope
    }

    pub fn add_ignore_file(&mut self, folder: &Path, content: &[u8]) {
        self.ignores.push(IgnoreFile::parse(folder, content).into());
    }

    /// Returns an empty scope that treats case as this one does.
    pub fn without_rules(&self) -> Self {
        Self { case: self.case, ..Self::default() }
    }

    pub fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        self.ignores.iter().rev().find_map(|file| file.ignores(path, is_folder, self.case)).unwrap_or(false)
    }

    pub fn filter(&self, file: &Path) -> Option<&str> {
        self.attributes.filter(file, self.case)
    }

    /// Returns the filter that would encrypt this file in a commit, as git-crypt's does.
    pub fn encrypting_filter(&self, file: &Path) -> Option<&str> {
        let config = self.repository.as_ref().map(|repository| &repository.config);
        self.filter(file).filter(|filter| git_config::encrypts(filter, config))
    }

    /// Returns whether git encrypts this file, or the file that its name says it is a copy of.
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

/// The rules that the folder to copy inherits from the folders above it.
#[derive(Default)]
pub struct InheritedRules {
    pub scope: Scope,
    pub ignored: bool,
    /// Unlike `ignored`, this is true even if `workspace.include` names the folder.
    pub is_ignored_by_git: bool,
    pub warning: Option<String>,
    cached_stats: Vec<CachedStat>,
}

impl InheritedRules {
    pub fn is_current(&self) -> bool {
        self.cached_stats.iter().all(CachedStat::is_current)
            && self.scope.repository.iter().all(|outer| outer.is_current())
    }

    pub fn of(source: &Source, filter: &UserFilter) -> Result<Self> {
        let folder = source.folder.as_path();
        let root = source.root();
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
        let mut inherited = Self::default();
        match top {
            Some(top) if !git::has_repository(top) => return refuse("it is part of git's own folder"),
            Some(top) if top == folder => return Ok(inherited),
            Some(top) => match Repository::open(top, source) {
                Ok(repository) => inherited.scope = Scope::of(&repository.into()),
                Err(cause) => {
                    inherited.warning = Some(format!(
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
            |above: &&Path| [".gitignore", attributes::FILE].map(|name| CachedStat::of(above.join(name)));
        let cached_stats = steps.iter().skip(1).flat_map(rule_files).collect();
        for pair in steps.windows(2).rev() {
            let child = pair[0];
            let parent = pair[1];
            inherited.scope.add_ignore_file(
                parent,
                &host_file::read_rules(&parent.join(".gitignore")).unwrap_or_default(),
            );
            inherited
                .scope
                .attributes
                .add_file(parent, &host_file::read_rules(&parent.join(attributes::FILE)).unwrap_or_default());
            inherited.ignored |= inherited.scope.ignores(child, true);
            // The user has opened an ignored folder as a project of its own.
            if inherited.ignored && root.starts_with(child) {
                inherited = Self::default();
            }
        }
        inherited.is_ignored_by_git = inherited.ignored;
        inherited.ignored = inherited.ignored && !filter.includes(folder, true);
        if inherited.ignored
            && inherited.scope.tracked_under(folder).next().is_none()
            && !filter.includes_under(folder)
        {
            return refuse("git ignores it, and workspace.include does not name it");
        }
        Ok(Self { cached_stats, ..inherited })
    }
}
