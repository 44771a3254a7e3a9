//! Sparse files: a machine's writable disk, and copies of that and of its memory.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::api::{Error, Result};

/// One disk is in use for minutes or hours, and a crash of its machine is the end of it. So it has no
/// journal and no spare superblocks, and next to nothing is written until the guest does.
const FORMAT: [&str; 14] = [
    "-qF",
    "-b",
    "4096",
    "-i",
    "8192",
    "-I",
    "256",
    "-m",
    "0",
    "-O",
    "^has_journal,^resize_inode,sparse_super2",
    "-E",
    "lazy_itable_init=1,nodiscard,num_backup_sb=0",
    "--",
];

pub fn formatter() -> Result<PathBuf> {
    let places = ["/usr/sbin", "/sbin", "/usr/bin"].map(|folder| Path::new(folder).join("mkfs.ext4"));
    let found = places.into_iter().find(|place| place.exists());
    found.ok_or_else(|| {
        Error::unavailable("a machine's disk needs mkfs.ext4. The user must install e2fsprogs")
    })
}

/// The most that a machine can make the host store. It leaves room for the file system's own tables, and
/// for a sandbox to pass its limit and be told so.
pub fn size_for(disk_bytes: u64) -> u64 {
    (disk_bytes + disk_bytes / 16 + (64 << 20)).next_multiple_of(1 << 20)
}

/// Blocks.
pub fn format(formatter: &Path, disk: &File, size: u64) -> io::Result<()> {
    disk.set_len(size)?;
    let mut command = Command::new(formatter);
    let output = command.args(FORMAT).arg("/dev/stdin").stdin(Stdio::from(disk.try_clone()?)).output()?;
    match output.status.success() {
        true => Ok(()),
        false => {
            Err(io::Error::other(format!("mkfs.ext4: {}", String::from_utf8_lossy(&output.stderr).trim())))
        }
    }
}

/// A path to a file that may have lost its name.
pub fn by_handle(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Blocks. Holes stay holes, and where the file system can share blocks, nothing is copied.
pub fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let (size, mut end) = (from.metadata()?.len(), 0);
    to.set_len(size)?;
    while end < size {
        let start = match rustix::fs::seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(from, SeekFrom::Hole(start))?.min(size);
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end.saturating_sub(start)), &mut to)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_has_every_byte_and_stays_sparse() {
        let (from, to) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        from.set_len(9 << 20).unwrap();
        [0, 4095, 5 << 20].into_iter().for_each(|at| from.write_all_at(b"data", at).unwrap());
        copy(&from, &to).unwrap();
        assert!(std::fs::read(by_handle(&from)).unwrap() == std::fs::read(by_handle(&to)).unwrap());
        assert!(to.metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}
