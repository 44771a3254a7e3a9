//! The entries of git's trees.

use std::collections::BTreeMap;

use super::Id;
use crate::workspace::{Blob, Leaf};

const FOLDER: u32 = 0o40000;
const LINK: u32 = 0o120000;
pub const SUBMODULE: u32 = 0o160000;
const KIND: u32 = 0o170000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Entry {
    pub mode: u32,
    pub id: Id,
}

pub type Folder = BTreeMap<Box<[u8]>, Entry>;

impl Entry {
    pub fn of(leaf: &Leaf, id: Id) -> Self {
        let file = if leaf.is_executable() { 0o100755 } else { 0o100644 };
        Self { mode: if leaf.is_link { LINK } else { file }, id }
    }

    pub fn folder(id: Id) -> Self {
        Self { mode: FOLDER, id }
    }

    pub fn is_folder(self) -> bool {
        self.mode & KIND == FOLDER
    }

    pub fn is_file(self) -> bool {
        self.mode & KIND == 0o100000
    }

    /// Git takes any other mode for a submodule's too.
    pub fn is_submodule(self) -> bool {
        !(self.is_folder() || self.is_file() || self.mode & KIND == LINK)
    }

    pub fn with_content(self, content: Blob) -> Leaf {
        let mode = if self.mode & 0o100 == 0 { 0o644 } else { 0o755 };
        if self.mode & KIND == LINK { Leaf { content, ..Leaf::link([]) } } else { Leaf::file(content, mode) }
    }
}

/// Returns a tree's entries, in git's order.
pub fn entries(mut tree: &[u8], id_length: usize) -> impl Iterator<Item = (&[u8], Entry)> {
    std::iter::from_fn(move || {
        let (name, entry, rest) = first_entry(tree, id_length)?;
        tree = rest;
        Some((name, entry))
    })
}

pub fn first_entry(tree: &[u8], id_length: usize) -> Option<(&[u8], Entry, &[u8])> {
    let (text, rest) = tree.split_at(memchr::memchr(0, tree)?);
    let (mode, name) = text.split_at(text.iter().position(|&byte| byte == b' ')?);
    let (id, rest) = rest[1..].split_at_checked(id_length)?;
    let mode = mode.iter().fold(0u32, |mode, digit| mode << 3 | u32::from(digit & 7));
    Some((&name[1..], Entry { mode, id: Id::from_bytes(id)? }, rest))
}
