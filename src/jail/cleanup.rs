//! Removing the folder and the cgroups that a sandbox leaves, and locking a folder against that.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::plan::{Cgroups, Plan};
use crate::{disk, sys};

/// A sandbox's folder outlasts its processes while it has a file of this name. No command can reach that file.
pub const KEEP_MARK: &str = "keep";

/// Waits until no sandbox runs in a folder. None can start there while the returned file is open.
pub fn lock(folder: &Path) -> io::Result<File> {
    File::open(folder).and_then(|folder| folder.lock().map(|()| folder))
}

/// A folder that cannot be read may have the mark.
pub fn is_kept(folder: &Path) -> bool {
    folder.join(KEEP_MARK).try_exists().unwrap_or_else(|_| folder.is_dir())
}

/// Moves the sandbox's folder to the trash, and leaves the rest to a child, so that the shim can report the end.
pub fn remove_in_background(plan: &Plan, mounts: Option<File>) -> io::Result<()> {
    if fs::rename(&plan.folder, &plan.trash).is_err() {
        drop(mounts);
        return disk::remove(&plan.folder);
    }
    let (mut shim_exit, shim_alive) = io::pipe()?;
    match sys::fork_into(0, None) {
        Ok(Some(_)) => {
            std::mem::forget((mounts, shim_alive));
            return Ok(());
        }
        // Whichever process closes the mount namespace last waits for the kernel, so the child outlives the shim.
        Ok(None) => {
            drop(shim_alive);
            shim_exit.read_to_end(&mut Vec::new())?;
        }
        Err(_) => {}
    }
    drop(mounts);
    disk::remove(&plan.trash)
}

/// Removes what a sandbox leaves once its processes are gone. The daemon calls this too, for a shim
/// that was killed.
pub fn clean_up(cgroups: &Cgroups, folder: &Path) -> io::Result<()> {
    // The folder names the cgroups, so it stays for the next sweep if any of them does.
    remove_cgroups(cgroups)?;
    if is_kept(folder) { Ok(()) } else { disk::remove(folder) }
}

pub fn remove_cgroups(cgroups: &Cgroups) -> io::Result<()> {
    const ATTEMPTS: usize = 200;
    let remove_cgroup = |cgroup: &PathBuf| {
        for _ in 0..ATTEMPTS {
            match fs::remove_dir(cgroup) {
                // A dying process stays in its cgroup for a moment.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                result => return result,
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    };
    cgroups.v1.iter().chain(&cgroups.v2).try_for_each(remove_cgroup)
}
