//! The git history that goes into a copy, beside its files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::alternates::ReachableObjects;
use super::git::Repository;
use super::intake::Intake;
use super::scan::{History, Skip};
use super::scratch_repository::{Failure, Tools};
use super::subfolder::{Subfolder, SubfolderHistory};
use super::{Node, Tree, View, git};
use crate::api::Result;

/// For each repository, the tracked files that were left out. The sandbox's git would show them as deleted.
pub type Withheld = Vec<(String, Vec<String>)>;

/// The `.git` folders of one host folder's latest copy, so that the next copy reads only what is new.
#[derive(Default)]
pub struct Histories {
    by_top: HashMap<PathBuf, WholeHistory>,
    /// There is one if the host folder lies below the top of its repository.
    subfolder: Option<SubfolderHistory>,
}

/// The `.git` of a repository that lies wholly within the host folder.
struct WholeHistory {
    git_folder: Tree,
    /// These stand in for its objects, if it borrows from another repository.
    reachable: Option<ReachableObjects>,
}

/// A view's files, with each repository's `.git`.
pub struct WithHistory {
    pub tree: Tree,
    pub withheld: Withheld,
    pub warnings: Vec<String>,
}

impl Histories {
    /// `scratch` is a folder of the daemon's own, for temporary files.
    pub fn add_to(&mut self, view: &View, intake: &Intake, scratch: &Path) -> Result<WithHistory> {
        let tools = Tools { caller: &view.source.caller, intake, scratch };
        let mut tree = view.tree().clone();
        let mut warnings = warnings(view);
        let mut repositories = view.repositories();
        let mut by_top = HashMap::new();
        for (top, repository) in &repositories {
            let history = self.whole_history(top, repository, tools, &mut warnings)?;
            tree.set(&top.join(git::FOLDER), Some(Node::Folder(history.git_folder.clone())));
            by_top.insert(top.clone(), history);
        }
        self.by_top = by_top;
        self.update_subfolder(view, tools, &mut warnings)?;
        if let Some((history, repository)) = self.subfolder.as_ref().zip(view.repository()) {
            tree.set(git::FOLDER.as_ref(), Some(Node::Folder(history.git_folder.clone())));
            repositories.push((PathBuf::new(), repository));
        }
        let left_out = view.left_out(Skip::is_kept_out);
        let withheld =
            repositories.iter().filter_map(|(top, repository)| withheld(view, top, repository, &left_out));
        Ok(WithHistory { tree, withheld: withheld.collect(), warnings })
    }

    fn whole_history(
        &self,
        top: &Path,
        repository: &Repository,
        tools: Tools<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<WholeHistory> {
        let old = self.by_top.get(top);
        let old_folder = old.map(|old| &old.git_folder);
        let mut git_folder = repository.history_without_objects(old_folder, tools.intake)?;
        let old_reachable = old.and_then(|old| old.reachable.as_ref());
        let packed = repository
            .has_alternates()
            .then(|| ReachableObjects::of(repository, &git_folder, old_reachable, tools));
        let reachable = match packed.transpose() {
            Ok(reachable) => reachable,
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Git(cause)) => {
                warnings.push(format!(
                    "{} lacks the history that it borrows from another repository, since {cause}. Run `git fsck` on the host",
                    top.join(git::FOLDER).display()
                ));
                None
            }
        };
        let objects = match &reachable {
            Some(reachable) => Some(Node::Folder(reachable.objects.clone())),
            None => repository.objects(old_folder.filter(|_| old_reachable.is_none()), tools.intake)?,
        };
        git_folder.set(git::OBJECTS.as_ref(), objects);
        Ok(WholeHistory { git_folder, reachable })
    }

    fn update_subfolder(&mut self, view: &View, tools: Tools<'_>, warnings: &mut Vec<String>) -> Result<()> {
        let old = self.subfolder.take();
        let folder = &view.source.folder;
        let Some(repository) = view.repository().filter(|repository| repository.top != *folder) else {
            return Ok(());
        };
        let subfolder = Subfolder { repository, folder, is_ignored: view.start.is_ignored_by_git };
        let history = match old.filter(|old| old.top == repository.top) {
            Some(old) if old.is_current() => Ok(old),
            old => subfolder.history(old.as_ref(), tools),
        };
        let whole = advice_on_whole_repository(view, repository);
        match history {
            Ok(history) => {
                warnings.push(format!(
                    "this folder is part of a larger repository. Git here has only the folder's own history, with other commit ids and no remote. {whole}"
                ));
                warnings.extend(history.warning().cloned());
                self.subfolder = Some(history);
            }
            Err(Failure::Git(cause)) => warnings.push(format!(
                "this folder is part of a larger repository, and the copy has no git history, since {cause}. {whole}"
            )),
            Err(Failure::Fatal(error)) => return Err(error),
        }
        Ok(())
    }
}

fn advice_on_whole_repository(view: &View, repository: &Repository) -> String {
    let is_allowed = view.source.roots.iter().any(|root| repository.top.starts_with(root));
    format!(
        "For the whole repository, with any packages and settings that the build needs from there, create a sandbox with `workspace` set to {}{}",
        serde_json::Value::from(repository.top.to_string_lossy()),
        if is_allowed { "" } else { ", which asks the user" }
    )
}

fn warnings(view: &View) -> Vec<String> {
    let mut warnings = Vec::from_iter(view.start.warning.clone());
    view.each_folder(|path, folder| {
        if let History::Unusable(cause) = &folder.history {
            warnings.push(format!(
                "{} was left out, so only .gitignore files were obeyed: {cause}",
                path.join(git::FOLDER).display()
            ));
        }
    });
    warnings
}

/// `top` is where the repository's `.git` is in the copy, and the files' paths start there.
fn withheld(
    view: &View,
    top: &Path,
    repository: &Repository,
    left_out: &[PathBuf],
) -> Option<(String, Vec<String>)> {
    let host_top = view.source.folder.join(top);
    let prefix = host_top.strip_prefix(&repository.top).ok()?;
    let mut files = Vec::new();
    for path in left_out.iter().map(|path| view.source.folder.join(path)) {
        let tracked = repository.tracked_under(&path).filter_map(|file| file.strip_prefix(prefix).ok());
        files.extend(tracked.map(|file| file.to_string_lossy().into_owned()));
    }
    (!files.is_empty()).then(|| (top.to_string_lossy().into_owned(), files))
}
