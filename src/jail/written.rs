//! The folders that hold all that a sandbox has written, for its guest to measure.
//!
//! An overlay's merged view would not do: it also shows what the host writes to a lower layer meanwhile.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::FdFlags;
use rustix::mount::MountAttrFlags;

use super::mount;
use super::plan::{Mount, Plan};
use crate::disk;
use crate::wire::{SetupError, Step};

pub struct WrittenFolders {
    /// A read-only mount of the sandbox's folder, which is attached nowhere. No `..` leads out of it.
    tree: OwnedFd,
    folders: Vec<OwnedFd>,
}

impl WrittenFolders {
    pub fn open(plan: &Plan) -> Result<Self, SetupError> {
        let top = plan.persistent_folder.as_ref().unwrap_or(&plan.folder);
        let tree = mount::detach(top, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
        let mounted = plan.root.mounts.iter().filter_map(|mount| match mount {
            Mount::Writable { host, .. } => Some(host),
            Mount::Layered { overlay, .. } | Mount::Cache { overlay, .. } => Some(&overlay.upper),
            _ => None,
        });
        let all = mounted.chain(plan.root.overlay.iter().map(|overlay| &overlay.upper));
        let all = all.chain(plan.root.system.iter().map(|system| &system.upper));
        let names = BTreeSet::from_iter(all.filter_map(|folder| folder.strip_prefix(top).ok()));
        let folders = names.into_iter().map(|name| disk::open_folder(&tree, name));
        Ok(Self { folders: folders.collect::<Result<_, _>>().step("open the writable folders")?, tree })
    }

    /// Keeps every descriptor open across the exec. Returns the descriptors of the mount and of the folders.
    pub fn keep_across_exec(&self) -> rustix::io::Result<(RawFd, Vec<RawFd>)> {
        let pass = |own: &OwnedFd| rustix::io::fcntl_setfd(own, FdFlags::empty()).map(|()| own.as_raw_fd());
        Ok((pass(&self.tree)?, self.folders.iter().map(pass).collect::<Result<_, _>>()?))
    }
}
