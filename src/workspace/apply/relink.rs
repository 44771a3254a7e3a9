//! Brings back a removed file as the hard link that it was.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use cap_std::fs::Dir;

use super::Record;
use crate::workspace::file_attributes::{Attributes, Inode};
use crate::workspace::{Leaf, host, host_file, is_same};

/// For each file that a record makes again and that had other names, one of those names.
pub struct OtherNames<'a> {
    top: &'a Dir,
    in_folder: HashMap<Inode, PathBuf>,
    /// The slots of the files whose names were all removed, and that have been written again.
    staged: RefCell<HashMap<Inode, OsString>>,
}

impl<'a> OtherNames<'a> {
    /// Finds the other names. The folder is searched only if the record has such a file.
    pub fn find(top: &'a Dir, record: &Record) -> Self {
        let made = record.differences.edits.iter().filter(|edit| edit.old.is_none());
        let wanted =
            Vec::from_iter(made.filter_map(|edit| record.attributes.files.get(&edit.path)?.shared_inode));
        let mut in_folder = HashMap::new();
        if !wanted.is_empty() {
            let folder = &record.header.folder;
            for entry in ignore::WalkBuilder::new(folder).standard_filters(false).build().flatten() {
                if wanted.iter().any(|inode| entry.ino() == Some(inode.number))
                    && let (Ok(metadata), Ok(path)) = (entry.metadata(), entry.path().strip_prefix(folder))
                {
                    in_folder.insert(Inode::of(&metadata), path.into());
                }
            }
        }
        Self { top, in_folder, staged: RefCell::default() }
    }

    /// Makes the slot a link to another name of the file, if one still has this content. If it returns false, the
    /// caller writes the slot.
    pub fn link(&self, attributes: &Attributes, leaf: &Leaf, staging: &Dir, slot: &OsStr) -> bool {
        let Some(inode) = attributes.shared_inode else { return false };
        let link_from = |folder: &Dir, name: &OsStr| {
            is_same(host_file::open_leaf(folder, name).ok().as_ref(), Some(leaf))
                && folder.hard_link(name, staging, slot).is_ok()
        };
        let other = self.in_folder.get(&inode).and_then(|path| host::parent(self.top, path).ok());
        if other.is_some_and(|(folder, name)| link_from(&folder, name)) {
            return true;
        }
        let mut staged = self.staged.borrow_mut();
        let first = staged.entry(inode).or_insert_with(|| slot.into());
        first != slot && link_from(staging, first)
    }
}
