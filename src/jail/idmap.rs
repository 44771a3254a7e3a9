//! Idmapped mounts, for a daemon that runs as root.
//!
//! Root's sandboxes run as a user that owns nothing. In such a mount, that user stands for the folder's owner.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::OpenTreeFlags;
use rustix::process::WaitOptions;

use super::plan::{Mount, Root};
use crate::sys;

/// A detached mount for each folder of a plan that the sandbox's user does not own, or the reason why there is none.
#[derive(Default)]
pub struct MappedFolders(HashMap<PathBuf, io::Result<OwnedFd>>);

impl MappedFolders {
    /// Maps each folder of `root` that needs it. Only root can do this, and only outside the sandbox's user namespace.
    pub fn of(root: &Root, sandbox_ids: (u32, u32)) -> Self {
        let layers = root.mounts.iter().flat_map(|mount| match mount {
            Mount::Layered { overlay, .. } => &overlay.layers[..],
            Mount::Cache { overlay, .. } => &overlay.layers[..1],
            _ => &[],
        });
        let mut namespaces = HashMap::new();
        let mut mapped = HashMap::new();
        for folder in root.shared.iter().map(|shared| &shared.folder).chain(layers) {
            let owner = fs::metadata(folder).map(|found| (found.uid(), found.gid()));
            let Some(owner) = owner.ok().filter(|owner| *owner != sandbox_ids) else { continue };
            let namespace = match namespaces.entry(owner) {
                Entry::Occupied(known) => Ok(known.into_mut()),
                Entry::Vacant(new) => user_namespace(owner, sandbox_ids).map(|made| new.insert(made)),
            };
            mapped.insert(folder.clone(), namespace.and_then(|namespace| map(folder, namespace)));
        }
        Self(mapped)
    }

    /// Takes a folder's mapped mount. Returns `None` if the folder needs no mapping.
    pub fn take(&mut self, folder: &Path) -> Option<io::Result<OwnedFd>> {
        self.0.remove(folder)
    }
}

fn user_namespace(owner: (u32, u32), sandbox_ids: (u32, u32)) -> io::Result<File> {
    let (mut held, hold) = io::pipe()?;
    let Some(holder) = sys::fork_into(libc::CLONE_NEWUSER, None)? else {
        drop(hold);
        std::process::exit(held.read(&mut [0]).is_err().into());
    };
    let write = |file, from, to| fs::write(format!("/proc/{holder}/{file}"), format!("{from} {to} 1"));
    let namespace = write("uid_map", owner.0, sandbox_ids.0)
        .and_then(|()| write("gid_map", owner.1, sandbox_ids.1))
        .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
    drop(hold);
    rustix::process::waitpid(Some(holder), WaitOptions::empty())?;
    namespace
}

fn map(folder: &Path, namespace: &File) -> io::Result<OwnedFd> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(CWD, folder, flags)?;
    sys::map_mount(tree.as_fd(), namespace.as_fd()).map(|()| tree)
}
