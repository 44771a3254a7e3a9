//! Builds the layer that goes over an image for a container. It holds the guest, and the folders that the guest needs.

use std::io;

use super::guest::guest_binary;
use crate::api::Digest;
use crate::wire::{GUEST_PATH, SPOOL_FOLDER, SUDO_PATHS, WORKDIR};

/// Returns the layer as a tar archive, and its digest. Each of `extra_folders` is a path and a mode.
pub fn build(owner: u32, extra_folders: &[(&str, u32)]) -> (Vec<u8>, Digest) {
    let layer = write(owner, extra_folders).expect("writing to memory cannot fail");
    let digest = Digest::of(&layer);
    (layer, digest)
}

fn write(owner: u32, extra_folders: &[(&str, u32)]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let [guest_folder, programs] =
        [GUEST_PATH, SUDO_PATHS[0]].map(|path| path.rsplit_once('/').unwrap_or_default().0);
    // gVisor would put an empty /tmp in memory, so the spool folder is created in it.
    let usual =
        [(guest_folder, 0o755), (programs, 0o755), (WORKDIR, 0o755), ("/tmp", 0o1777), (SPOOL_FOLDER, 0o755)];
    for (folder, mode) in usual.iter().chain(extra_folders) {
        let mut header = header(0, *mode, owner);
        header.set_entry_type(tar::EntryType::Directory);
        archive.append_data(&mut header, &folder[1..], io::empty())?;
    }
    let mut link = header(0, 0o777, owner);
    link.set_entry_type(tar::EntryType::Symlink);
    archive.append_link(&mut link, &SUDO_PATHS[0][1..], GUEST_PATH)?;
    // The workspace starts empty, whatever the image has there.
    for (path, content) in [(&*format!("{WORKDIR}/.wh..wh..opq"), &[][..]), (GUEST_PATH, &guest_binary()[..])]
    {
        archive.append_data(&mut header(content.len() as u64, 0o755, owner), &path[1..], content)?;
    }
    archive.into_inner()
}

/// Returns a tar header whose user and group are both `owner`.
pub fn header(size: u64, mode: u32, owner: u32) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(owner.into());
    header.set_gid(owner.into());
    header
}
