//! A host folder at one moment: its tree, what was left out of that, and the rules that decided.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::filter::{InheritedRules, Scope};
use super::git::{self, Repository};
use super::scan::{GitFolderState, ScannedFolder, SkipReason};
use super::{Source, Tree, host, host_file};
use crate::policy::secrets;

#[derive(Clone)]
pub struct View {
    pub source: Arc<Source>,
    pub(super) inherited: Arc<InheritedRules>,
    pub(super) top: Arc<ScannedFolder>,
}

impl View {
    pub fn tree(&self) -> &Tree {
        &self.top.tree
    }

    pub(super) fn each_folder<'a>(&'a self, mut visit: impl FnMut(&Path, &'a ScannedFolder)) {
        let mut pending = vec![(PathBuf::new(), &*self.top)];
        while let Some((path, folder)) = pending.pop() {
            visit(&path, folder);
            pending.extend(folder.folders.iter().rev().map(|(name, inner)| (path.join(name), &**inner)));
        }
    }

    /// Returns whether the host has something there, or above, that is kept from sandboxes.
    pub fn leaves_out(&self, path: &Path) -> bool {
        self.nearest(path).1.is_some()
    }

    /// Does as [`Self::leaves_out`], for what stays out even if git tracks it.
    pub fn withholds(&self, path: &Path) -> bool {
        self.nearest(path).1.is_some_and(SkipReason::is_kept_out)
    }

    /// Returns the innermost folder on the way to a path, and why the next name is left out of that folder, if it is.
    fn nearest(&self, path: &Path) -> (&ScannedFolder, Option<SkipReason>) {
        let mut folder = &*self.top;
        for name in path {
            match folder.folders.get(name) {
                Some(inner) => folder = inner,
                None => return (folder, folder.left_out.get(name).copied()),
            }
        }
        (folder, None)
    }

    /// Returns the filter with which the user's git would encrypt a file at this path.
    pub(super) fn encrypting_filter(&self, path: &Path) -> Option<&str> {
        self.nearest(path).0.scope.encrypting_filter(&self.source.folder.join(path))
    }

    /// Returns whether git would ignore a new file at this path.
    pub(super) fn ignores_new_file(&self, path: &Path) -> bool {
        let (folder, _) = self.nearest(path);
        let is_new = |part: &&Path| self.tree().get(part).is_none();
        let mut parts = path.ancestors().filter(|part| part.parent().is_some()).take_while(is_new).peekable();
        parts.peek().is_some()
            && (folder.is_ignored
                || parts.any(|part| folder.scope.ignores(&self.source.folder.join(part), part != path)))
    }

    /// Returns the paths that are left out for the wanted reasons. Each `.git` counts as ignored.
    pub(super) fn left_out(&self, is_wanted: impl Fn(SkipReason) -> bool) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        self.each_folder(|path, folder| {
            let history = (!matches!(folder.history, GitFolderState::Absent))
                .then_some((git::FOLDER.as_ref(), SkipReason::Ignored));
            let all = folder.left_out.iter().map(|(name, skip)| (name.as_os_str(), *skip)).chain(history);
            paths.extend(all.filter(|(_, skip)| is_wanted(*skip)).map(|(name, _)| path.join(name)));
        });
        paths
    }

    /// Returns the secrets and the excluded files, which a sandbox would see in the folder itself.
    pub fn secrets(&self) -> Vec<PathBuf> {
        let mut paths = self.left_out(|skip| matches!(skip, SkipReason::Secret | SkipReason::Excluded));
        paths.extend(self.ignored_secrets());
        paths.retain(|path| !self.source.own_paths.contains(&self.source.folder.join(path)));
        paths.sort();
        paths
    }

    /// Returns the secrets that are left out, whether git ignores them or not.
    pub(super) fn left_out_secrets(&self) -> Vec<PathBuf> {
        [self.left_out(|skip| skip == SkipReason::Secret), self.ignored_secrets()].concat()
    }

    fn ignored_secrets(&self) -> Vec<PathBuf> {
        let mut paths = self.left_out(|skip| skip == SkipReason::Ignored);
        paths.retain(|path| {
            let host = self.source.folder.join(path);
            let is_json = path.extension().is_some_and(|extension| extension == "json");
            let holds_secret =
                || host_file::read_small(&host).is_ok_and(|start| secrets::has_secret_content(&host, &start));
            secrets::has_secret_name(path, host.is_dir())
                || (is_json || secrets::may_hold_secret(&host)) && holds_secret()
        });
        paths
    }

    /// Returns the repository that the folder is in, or is the top of.
    pub(super) fn repository(&self) -> Option<&Arc<Repository>> {
        self.top.scope.repository.as_ref()
    }

    /// Returns the folder's path from the top of its repository.
    pub fn prefix(&self) -> &Path {
        let prefix =
            self.repository().and_then(|repository| self.source.folder.strip_prefix(&repository.top).ok());
        prefix.unwrap_or(Path::new(""))
    }

    /// Returns the repositories within the folder, each with the path of its top.
    pub(super) fn repositories(&self) -> Vec<(PathBuf, &Arc<Repository>)> {
        let mut found = Vec::new();
        self.each_folder(|path, folder| {
            if let GitFolderState::Open(repository) = &folder.history {
                found.push((path.to_owned(), repository));
            }
        });
        found
    }

    pub(super) fn folders_with_changed_files(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        self.each_folder(|path, folder| folders.push((path.to_owned(), &folder.tree)));
        let has_changed = |(path, tree): &(PathBuf, &Tree)| {
            let Ok(folder) = host::open(&self.source.folder.join(path)) else { return true };
            let mut leaves = tree.nodes.iter().filter_map(|(name, node)| Some((name, node.leaf()?)));
            leaves.any(|(name, leaf)| host_file::unchanged(&folder, name, Some(leaf)).is_none())
        };
        folders.into_par_iter().with_min_len(8).filter(has_changed).map(|(path, _)| path).collect()
    }

    /// Returns whether the rule files that no watch covers are unchanged.
    pub(super) fn has_current_rules(&self) -> bool {
        let mut holds = self.inherited.is_current();
        self.each_folder(|_, folder| {
            holds &= match &folder.history {
                GitFolderState::Absent => true,
                GitFolderState::Open(repository) => repository.is_current(),
                GitFolderState::Unopened | GitFolderState::Unusable(_) => false,
            }
        });
        holds
    }

    pub fn ignore_matcher(&self) -> IgnoreMatcher {
        let ScannedFolder { scope, is_ignored, .. } = &*self.top;
        IgnoreMatcher {
            host: self.source.folder.clone(),
            scanned: Some(self.top.clone()),
            scope: scope.clone(),
            own: scope.without_rules(),
            is_ignored: *is_ignored,
        }
    }
}

/// Tells which new names in one folder of a sandbox are ignored. The sandbox's own rules can only add to the host's.
#[derive(Clone)]
pub struct IgnoreMatcher {
    host: PathBuf,
    scanned: Option<Arc<ScannedFolder>>,
    scope: Scope,
    own: Scope,
    is_ignored: bool,
}

impl IgnoreMatcher {
    pub fn add_ignore_file(&mut self, content: &[u8]) {
        self.own.add_ignore_file(&self.host, &content[..content.len().min(crate::wire::CHUNK)]);
    }

    pub fn ignores(&self, name: &OsStr, is_folder: bool) -> bool {
        let path = self.host.join(name);
        // The host's folder may be ignored by an ignore file within it.
        let is_left_out = self
            .scanned
            .as_ref()
            .is_some_and(|folder| folder.left_out.get(name) == Some(&SkipReason::Ignored));
        is_left_out && is_folder
            || self.is_ignored
            || self.scope.ignores(&path, is_folder)
            || self.own.ignores(&path, is_folder)
    }

    pub fn enter(&self, name: &OsStr) -> Self {
        let host = self.host.join(name);
        let scanned = self.scanned.as_ref().and_then(|outer| outer.folders.get(name));
        let is_ignored = scanned.map_or_else(
            || self.ignores(name, true),
            |inner| inner.is_ignored || self.own.ignores(&host, true),
        );
        let scope = scanned.map_or(&self.scope, |inner| &inner.scope).clone();
        Self { host, scanned: scanned.cloned(), scope, own: self.own.clone(), is_ignored }
    }
}
