//! The git history that goes into a copy, beside its files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::intake::Intake;
use super::scan::{History, Skip};
use super::{Node, Tree, View, git};
use crate::api::Result;

/// For each repository, the tracked files that were left out. The sandbox's git would show them as deleted.
pub type Withheld = Vec<(String, Vec<String>)>;

/// The `.git` folders of one host folder's latest copy, so that the next copy reads only what is new.
#[derive(Default)]
pub struct Histories {
    by_top: HashMap<PathBuf, Tree>,
}

/// A view's files, with each repository's `.git`.
pub struct WithHistory {
    pub tree: Tree,
    pub withheld: Withheld,
    pub warnings: Vec<String>,
}

impl Histories {
    /// `scratch` is a folder of the daemon's own, for temporary files.
    pub fn add_to(&mut self, view: &View, intake: &Intake, _scratch: &Path) -> Result<WithHistory> {
        let mut tree = view.tree().clone();
        let mut by_top = HashMap::new();
        for (top, repository) in view.repositories() {
            let history = repository.history(self.by_top.get(&top), intake)?;
            tree.set(&top.join(git::FOLDER), Some(Node::Folder(history.clone())));
            by_top.insert(top, history);
        }
        self.by_top = by_top;
        Ok(WithHistory { tree, withheld: withheld(view), warnings: warnings(view) })
    }
}

fn warnings(view: &View) -> Vec<String> {
    let mut warnings = Vec::from_iter(view.start.warning.clone());
    view.each_folder(|path, folder| match &folder.history {
        History::Unusable(cause) => warnings.push(format!(
            "{} was left out, so only .gitignore files were obeyed: {cause}",
            path.join(git::FOLDER).display()
        )),
        History::Open(repository) => warnings.extend(repository.warning(path)),
        _ => {}
    });
    warnings
}

fn withheld(view: &View) -> Withheld {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let left_out =
        Vec::from_iter(view.left_out(Skip::is_kept_out).iter().map(|path| view.source.folder.join(path)));
    let mut withheld = Withheld::new();
    for (top, repository) in view.repositories() {
        let files = Vec::from_iter(left_out.iter().flat_map(|path| repository.tracked_under(path)).map(text));
        withheld.extend((!files.is_empty()).then(|| (text(&top), files)));
    }
    withheld
}
