//! Mounting an overlay from folders that were opened as the host's user.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::{MountFlags, MoveMountFlags};

use super::idmap::MappedFolders;
use super::mount_point::{self, path_of};
use super::plan::Overlay;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct OpenOverlay {
    /// The lower layers, from the top down.
    layers: Vec<OwnedFd>,
    upper: OwnedFd,
    within_upper: PathBuf,
    work: OwnedFd,
    is_durable: bool,
}

impl OpenOverlay {
    /// Opens the overlay's folders. `resolve` says how the paths of the layers are followed.
    pub fn of(overlay: &Overlay, resolve: ResolveFlags, mapped: &mut MappedFolders) -> io::Result<Self> {
        let open_layer = |layer: &PathBuf| match mapped.take(layer).transpose()? {
            // An overlay takes a layer only from a mount that is attached in this namespace.
            Some(tree) => {
                rustix::mount::move_mount(&tree, "", CWD, layer, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
                io::Result::Ok(tree)
            }
            None => Ok(rustix::fs::openat2(CWD, layer, FOLDER, Mode::empty(), resolve)?),
        };
        Ok(Self {
            layers: overlay.layers.iter().rev().map(open_layer).collect::<io::Result<_>>()?,
            upper: open_folder(&overlay.upper)?,
            within_upper: overlay.within_upper.clone(),
            work: open_folder(&overlay.work)?,
            is_durable: overlay.is_durable,
        })
    }

    pub fn mount(&self, at: &Path) -> io::Result<()> {
        self.mount_with("", at)
    }

    /// Mounts the overlay with `more` options, each of which ends in a comma. Its folders are named by descriptor, which
    /// keeps the options short and free of commas.
    pub fn mount_with(&self, more: &str, at: &Path) -> io::Result<()> {
        let upper = mount_point::folder_in(self.upper.as_fd(), &self.within_upper)?;
        let layers = Vec::from_iter(self.layers.iter().map(|layer| path_of(layer).display().to_string()));
        // With an index, a write to one name of a hard-linked file would show under its other names too.
        let options = format!(
            "userxattr,index=off,{more}{}workdir={},upperdir={},lowerdir={}",
            if self.is_durable { "" } else { "volatile," },
            path_of(&self.work).display(),
            path_of(&upper).display(),
            layers.join(":")
        );
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        Ok(rustix::mount::mount("overlay", at, "overlay", flags, CString::new(options)?.as_c_str())?)
    }
}

pub fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, FOLDER, Mode::empty())?)
}
