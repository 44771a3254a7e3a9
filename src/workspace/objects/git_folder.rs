//! Reads and edits the files of a `.git` that is held as a tree.

use crate::workspace::scratch_repository::Outcome;
use crate::workspace::{Blob, Leaf, Tree};

pub const LFS_OBJECTS: &str = "lfs/objects";
pub const PACKS: &str = "objects/pack";

pub fn file(content: impl AsRef<[u8]>) -> Leaf {
    Leaf::file(Blob::of(content), 0o644)
}

pub fn content(git_folder: &Tree, path: &str) -> Outcome<Vec<u8>> {
    let mut content = Vec::new();
    git_folder.leaf(path.as_ref()).map(|leaf| leaf.content.write_to(&mut content)).transpose()?;
    Ok(content)
}

/// Appends settings to `config`. The file keeps its time, by which the sandbox's own stashes are told from the user's.
pub fn add_settings(git_folder: &mut Tree, settings: &str) -> Outcome<()> {
    if let Some(old) = git_folder.leaf("config".as_ref()).filter(|_| !settings.is_empty()) {
        let content = Blob::of([content(git_folder, "config")?, settings.into()].concat());
        git_folder.set_leaf("config".as_ref(), Some(Leaf { content, ..old.clone() }));
    }
    Ok(())
}
