//! A host folder at one moment: its tree, what was left out of that, and the rules that decided.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::filter::{Scope, Start};
use super::git::{self, Repository};
use super::history::{WithHistory, Withheld};
use super::scan::{History, Scanned, Skip};
use super::{Source, Tree, host, intake, remark};
use crate::policy::secrets;

#[derive(Clone)]
pub struct View {
    pub source: Arc<Source>,
    pub(super) start: Arc<Start>,
    pub(super) top: Arc<Scanned>,
}

/// What a new sandbox gets.
#[derive(Clone)]
pub struct Copy {
    pub view: View,
    /// The view's, with each repository's `.git`.
    pub tree: Tree,
    pub withheld: Withheld,
    pub warnings: Vec<String>,
}

impl View {
    pub fn tree(&self) -> &Tree {
        &self.top.tree
    }

    pub(super) fn each_folder<'a>(&'a self, mut visit: impl FnMut(&Path, &'a Scanned)) {
        let mut pending = vec![(PathBuf::new(), &*self.top)];
        while let Some((path, folder)) = pending.pop() {
            visit(&path, folder);
            pending.extend(folder.folders.iter().rev().map(|(name, inner)| (path.join(name), &**inner)));
        }
    }

    /// Whether the host has something there, or above, that is kept from sandboxes.
    pub fn leaves_out(&self, path: &Path) -> bool {
        let step = |folder: &'_ Arc<Scanned>, name| match folder.folders.get(name) {
            Some(inner) => Ok(inner.clone()),
            None => Err(folder.left_out.contains_key(name)),
        };
        path.iter().try_fold(self.top.clone(), |folder, name| step(&folder, name)).err().unwrap_or(false)
    }

    /// Each `.git` counts as ignored.
    pub(super) fn left_out(&self, is_wanted: impl Fn(Skip) -> bool) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        self.each_folder(|path, folder| {
            let history =
                (!matches!(folder.history, History::Absent)).then_some((git::FOLDER.as_ref(), Skip::Ignored));
            let all = folder.left_out.iter().map(|(name, skip)| (name.as_os_str(), *skip)).chain(history);
            paths.extend(all.filter(|(_, skip)| is_wanted(*skip)).map(|(name, _)| path.join(name)));
        });
        paths
    }

    /// The secrets and the excluded files, which a sandbox would see in the folder itself.
    pub fn secrets(&self) -> Vec<PathBuf> {
        let mut paths = self.left_out(|skip| matches!(skip, Skip::Secret | Skip::Excluded));
        paths.extend(self.ignored_secrets());
        paths.retain(|path| !self.source.own_paths.contains(&self.source.folder.join(path)));
        paths.sort();
        paths
    }

    /// The secrets that are left out, whether git ignores them or not.
    pub(super) fn left_out_secrets(&self) -> Vec<PathBuf> {
        [self.left_out(|skip| skip == Skip::Secret), self.ignored_secrets()].concat()
    }

    fn ignored_secrets(&self) -> Vec<PathBuf> {
        let mut paths = self.left_out(|skip| skip == Skip::Ignored);
        paths.retain(|path| {
            let host = self.source.folder.join(path);
            let is_json = path.extension().is_some_and(|extension| extension == "json");
            let holds_secret =
                || git::read_small(&host).is_ok_and(|start| secrets::has_secret_content(&host, &start));
            secrets::has_secret_name(path, host.is_dir())
                || (is_json || secrets::is_worth_reading(&host)) && holds_secret()
        });
        paths
    }

    /// The one that the folder is in, or is the top of.
    pub(super) fn repository(&self) -> Option<&Arc<Repository>> {
        self.top.scope.repository.as_ref()
    }

    /// Its path from the top of that repository.
    pub fn prefix(&self) -> &Path {
        let prefix =
            self.repository().and_then(|repository| self.source.folder.strip_prefix(&repository.top).ok());
        prefix.unwrap_or(Path::new(""))
    }

    /// Those within the folder, each with the path of its top.
    pub(super) fn repositories(&self) -> Vec<(PathBuf, &Arc<Repository>)> {
        let mut found = Vec::new();
        self.each_folder(|path, folder| {
            if let History::Open(repository) = &folder.history {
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
            leaves.any(|(name, leaf)| intake::unchanged(&folder, name, Some(leaf)).is_none())
        };
        folders.into_par_iter().with_min_len(8).filter(has_changed).map(|(path, _)| path).collect()
    }

    /// Whether what no watch covers is as it was.
    pub(super) fn has_current_rules(&self) -> bool {
        let mut holds = self.start.is_current();
        self.each_folder(|_, folder| {
            holds &= match &folder.history {
                History::Absent => true,
                History::Open(repository) => repository.is_current(),
                History::Unopened | History::Unusable(_) => false,
            }
        });
        holds
    }

    pub(super) fn copy(&self, copied: WithHistory) -> Copy {
        let WithHistory { tree, withheld, secrets, withheld_from_history, mut warnings } = copied;
        let tracked = Vec::from_iter(
            withheld.iter().flat_map(|(top, files)| files.iter().map(move |file| Path::new(top).join(file))),
        );
        let remarks = [
            remark(&secrets, "left out as secrets", "The user can name any of them in workspace.include"),
            remark(
                &tracked,
                "left out, but tracked by git",
                "Git here has a one-line stand-in for their content",
            ),
            remark(
                &withheld_from_history,
                "withheld from git's history only, as old secrets or as files that are now ignored",
                "A push to a remote that lacks those versions fails. The user can name any of them in workspace.include",
            ),
            remark(
                &self.left_out(|skip| skip == Skip::Unreadable),
                "left out because they cannot be read",
                "Check their permissions on the host, and that they are at most 128 folders deep",
            ),
        ];
        warnings.extend(remarks.into_iter().flatten());
        Copy { view: self.clone(), tree, withheld, warnings }
    }

    pub fn sieve(&self) -> Sieve {
        let Scanned { scope, is_ignored, .. } = &*self.top;
        Sieve {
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
pub struct Sieve {
    host: PathBuf,
    scanned: Option<Arc<Scanned>>,
    scope: Scope,
    own: Scope,
    is_ignored: bool,
}

impl Sieve {
    pub fn add_ignore_file(&mut self, content: &[u8]) {
        self.own.add_ignore_file(&self.host, &content[..content.len().min(crate::wire::CHUNK)]);
    }

    pub fn ignores(&self, name: &OsStr, is_folder: bool) -> bool {
        let path = self.host.join(name);
        // The host's folder may be ignored by an ignore file within it.
        let is_left_out =
            self.scanned.as_ref().is_some_and(|folder| folder.left_out.get(name) == Some(&Skip::Ignored));
        is_left_out && is_folder
            || self.is_ignored
            || self.scope.ignores(&path, is_folder)
            || self.own.ignores(&path, is_folder)
    }

    pub fn enter(&self, name: &OsStr) -> Self {
        let (host, scanned) =
            (self.host.join(name), self.scanned.as_ref().and_then(|outer| outer.folders.get(name)));
        let is_ignored = scanned.map_or_else(
            || self.ignores(name, true),
            |inner| inner.is_ignored || self.own.ignores(&host, true),
        );
        let scope = scanned.map_or(&self.scope, |inner| &inner.scope).clone();
        Self { host, scanned: scanned.cloned(), scope, own: self.own.clone(), is_ignored }
    }
}
