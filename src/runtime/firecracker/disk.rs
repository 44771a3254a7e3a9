//! Formats and copies sparse files: a machine's writable disk, and the saved copies of its disk and memory.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use crate::api::{Error, Result};
use crate::util::program;

const MKFS_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// The options of mkfs.ext4. A disk is in use for minutes or hours, and does not outlive a crash of its machine. So it
/// has no journal and no spare superblocks, and next to nothing is written until the guest writes.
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

/// Returns the path of mkfs.ext4.
pub fn mkfs() -> Result<PathBuf> {
    let places = ["/usr/sbin", "/sbin", "/usr/bin"].map(|folder| Path::new(folder).join("mkfs.ext4"));
    let found = places.into_iter().find(|place| place.exists());
    found.ok_or_else(|| {
        Error::unavailable("a machine's disk needs mkfs.ext4. The user must install e2fsprogs")
    })
}

/// Returns the size of the disk, which is the most that a machine can make the host store. The size leaves room for the
/// file system's own tables, and for a sandbox to pass its limit and be told so.
pub fn size_for(disk_bytes: u64) -> u64 {
    (disk_bytes + disk_bytes / 16 + (64 << 20)).next_multiple_of(1 << 20)
}

/// Makes an ext4 file system of `size` bytes in the file. This call blocks.
pub fn format(mkfs: &Path, disk: &File, size: u64) -> io::Result<()> {
    disk.set_len(size)?;
    let mut command = Command::new(mkfs);
    command.args(FORMAT).arg("/dev/stdin").stdin(Stdio::from(disk.try_clone()?));
    let output = program::output(&mut command, MKFS_TIMEOUT)?;
    if !output.status.success() {
        return Err(io::Error::other(format!(
            "mkfs.ext4: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(())
}

/// Returns a path to an open file, which works even if the file has been unlinked.
pub fn proc_fd_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Copies a file. Holes stay holes, and where the file system can share blocks, nothing is copied. This call blocks.
pub fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let size = from.metadata()?.len();
    let mut end = 0;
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
        let from = tempfile::tempfile().unwrap();
        let to = tempfile::tempfile().unwrap();
        from.set_len(9 << 20).unwrap();
        for at in [0, 4095, 5 << 20] {
            from.write_all_at(b"data", at).unwrap();
        }
        copy(&from, &to).unwrap();
        assert!(std::fs::read(proc_fd_path(&from)).unwrap() == std::fs::read(proc_fd_path(&to)).unwrap());
        assert!(to.metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}
