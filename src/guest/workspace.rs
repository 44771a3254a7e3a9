//! Listing and fetching the workspace's files, and writing the host's edits among them.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Stat};
use rustix::io::Errno;
use serde_bytes::ByteBuf;

use super::files;
use super::layout::Layout;
use super::open_files::WrittenFiles;
use super::transfer::{IncomingFile, create_anew};
use crate::disk;
use crate::wire::{
    Area, Batch, CHUNK, Child, Expect, Failure, Fetched, Listing, Put, Receiver, Reply, Sender, Stamp,
    Timestamp, WORKDIR, WorkspaceEdit,
};

/// The most names in one reply. Each may be 255 bytes long.
const NAMES_PER_REPLY: usize = 2000;
/// The most refusals that are reported. More would not fit in one reply.
const MAX_REFUSED: usize = 200_000;

pub struct Workspace<'a> {
    pub layout: &'a Layout,
    /// When the sandbox had been filled.
    pub ready_at: Timestamp,
}

fn times(stat: &Stat) -> (Timestamp, Timestamp) {
    let time = |seconds, nanos: u64| Timestamp { seconds, nanos: nanos.cast_signed() };
    (time(stat.st_mtime, stat.st_mtime_nsec), time(stat.st_ctime, stat.st_ctime_nsec))
}

impl Workspace<'_> {
    fn locate(&self, path: &[u8]) -> PathBuf {
        self.layout.write_path_of(Area::Workspace).join(OsStr::from_bytes(path)).components().collect()
    }

    /// Returns whether no link and no file stands where a folder above the path should.
    fn has_only_folders_above(&self, path: &Path) -> bool {
        let top = self.layout.write_path_of(Area::Workspace);
        let mut above = path.ancestors().skip(1).take_while(|above| above.starts_with(top));
        above.all(|folder| fs::symlink_metadata(folder).map_or(true, |found| found.is_dir()))
    }

    fn existing_or_new(&self, incoming: Option<IncomingFile>) -> io::Result<IncomingFile> {
        incoming.map_or_else(|| IncomingFile::new(&self.locate(b"")), Ok)
    }

    /// Describes an entry for a listing. Returns `None` for a pipe, a socket or a device.
    fn describe(&self, stat: &Stat) -> Option<Child> {
        let (modified, changed) = times(stat);
        let is_touched = changed >= self.ready_at;
        let stamp = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory
                if self.layout.shared.is_unwritten_folder((changed.seconds, changed.nanos)) =>
            {
                return Some(Child::UnwrittenFolder);
            }
            FileType::Directory => return Some(Child::Folder { is_touched }),
            FileType::RegularFile | FileType::Symlink => {
                Stamp::pristine(stat.st_size.cast_unsigned(), stat.st_mode & 0o100 != 0, modified)
            }
            _ => return None,
        };
        Some(Child::Leaf(if is_touched { stamp.touched(stat.st_ino, changed) } else { stamp }))
    }

    pub async fn list(&self, folders: Vec<ByteBuf>, tx: &mut Sender) -> Result<Reply, Failure> {
        let mut batch = Batch::new(tx);
        for path in folders {
            let (mut children, end) = match self.children(&self.locate(&path)) {
                Ok(children) => (children, Listing::Complete),
                Err(Errno::NOENT) if !path.is_empty() => (Vec::new(), Listing::Complete),
                Err(_) => (Vec::new(), Listing::Unreadable),
            };
            while !children.is_empty() {
                let some = children.split_off(children.len().saturating_sub(NAMES_PER_REPLY));
                batch.push(&Reply::Listed(Listing::Children(some))).await?;
            }
            batch.push(&Reply::Listed(end)).await?;
        }
        Ok(batch.flush().await.map(|()| Reply::Done)?)
    }

    fn children(&self, folder: &Path) -> rustix::io::Result<Vec<(ByteBuf, Child)>> {
        let mut folder = Dir::new(disk::open_folder(CWD, folder)?)?;
        let mut children = Vec::new();
        while let Some(entry) = folder.read().transpose()? {
            let name = entry.file_name();
            if ![c".", c".."].contains(&name) {
                let child = match rustix::fs::statat(folder.fd()?, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => None,
                    stat => self.describe(&stat?),
                };
                children.extend(child.map(|child| (name.to_bytes().to_vec().into(), child)));
            }
        }
        Ok(children)
    }

    /// Returns the stamp and the status of the file or link at a path.
    fn leaf(&self, path: &Path) -> io::Result<Option<(Stamp, Stat)>> {
        match rustix::fs::lstat(path) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            stat => Ok(match self.describe(&stat?) {
                Some(Child::Leaf(stamp)) if self.has_only_folders_above(path) => Some((stamp, stat?)),
                _ => None,
            }),
        }
    }

    pub async fn fetch(&self, paths: Vec<ByteBuf>, tx: &mut Sender) -> Result<Reply, Failure> {
        let mut batch = Batch::new(tx);
        for path in paths {
            let fetched = self.send(&self.locate(&path), &mut batch).await.unwrap_or(Fetched::Unreadable);
            batch.push(&Reply::Fetched(fetched)).await?;
        }
        Ok(batch.flush().await.map(|()| Reply::Done)?)
    }

    async fn send(&self, path: &Path, batch: &mut Batch<'_>) -> io::Result<Fetched> {
        let Some((stamp, stat)) = self.leaf(path)? else { return Ok(Fetched::Nothing) };
        let is_stable = Stamp::is_stable(times(&stat).1);
        let mut target = None;
        if FileType::from_raw_mode(stat.st_mode) == FileType::Symlink {
            target = Some(fs::read_link(path)?.into_os_string().into_vec().into());
        } else {
            let (file, metadata) = files::open(path, File::options().read(true))?;
            let mut rest = file.take(metadata.len());
            let mut chunk = Vec::new();
            while rest.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
                batch
                    .push(&Reply::Data(std::mem::take(&mut chunk).into()))
                    .await
                    .map_err(io::Error::other)?;
            }
        }
        Ok(Fetched::Leaf { stamp, is_stable, mode: stat.st_mode & 0o777, target })
    }

    pub async fn edit(&self, rx: &mut Receiver) -> Result<Reply, Failure> {
        let mut incoming = None::<IncomingFile>;
        let mut refused = Vec::new();
        let mut numbers = 0..;
        let mut written = None;
        loop {
            match rx.receive().await? {
                WorkspaceEdit::Data(bytes) => {
                    let written = self.existing_or_new(incoming.take()).and_then(|mut incoming| {
                        files::make_room(self.layout, bytes.len() as u64)?;
                        incoming.file.write_all(&bytes).map(|()| incoming)
                    });
                    incoming = Some(written.map_err(|error| Failure::io(WORKDIR, error))?);
                }
                WorkspaceEdit::Put { path, expect, what } => {
                    let number = numbers.next();
                    let was_put = self.put(&self.locate(&path), expect, what, incoming.take(), &mut written);
                    refused.extend(number.filter(|_| was_put.is_err() && refused.len() < MAX_REFUSED));
                }
                WorkspaceEdit::End => return Ok(Reply::Refused(refused)),
            }
        }
    }

    /// Applies one edit, if the path holds what the host expects. A command sees the old file or the new, and never a
    /// part. But a file that a command is writing is changed in place, or that command would go on writing to a deleted file.
    fn put(
        &self,
        path: &Path,
        expect: Expect,
        what: Put,
        incoming: Option<IncomingFile>,
        written: &mut Option<WrittenFiles>,
    ) -> io::Result<()> {
        let found = self.leaf(path)?.map_or(Expect::Nothing, |(stamp, _)| Expect::Leaf(stamp));
        if !self.has_only_folders_above(path) || expect != Expect::Anything && expect != found {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let make_parent = || path.parent().map_or(Ok(()), fs::create_dir_all);
        match what {
            Put::Folder => fs::create_dir_all(path),
            Put::NoFolder => fs::remove_dir(path),
            Put::NoLeaf if found == Expect::Nothing => Ok(()),
            Put::NoLeaf => fs::remove_file(path),
            Put::Link(target) => {
                // If something stays in the way, making the link fails.
                let _ = fs::remove_file(path);
                make_parent().and_then(|()| symlink(OsStr::from_bytes(&target), path))
            }
            Put::File { mode } => {
                let incoming = self.existing_or_new(incoming)?;
                incoming.file.set_permissions(Permissions::from_mode(mode))?;
                make_parent()?;
                let copy_to = |mut copy: File| {
                    let size =
                        io::copy(&mut files::open(&incoming.path, File::options().read(true))?.0, &mut copy)?;
                    copy.set_len(size)?;
                    copy.set_permissions(Permissions::from_mode(mode))
                };
                if fs::symlink_metadata(path)
                    .is_ok_and(|file| written.get_or_insert_with(WrittenFiles::find).has(&file))
                    && let Ok((file, _)) = files::open(path, File::options().write(true))
                {
                    return copy_to(file);
                }
                fs::rename(&incoming.path, path).or_else(|error| match error.kind() {
                    io::ErrorKind::CrossesDevices => copy_to(create_anew(path)?),
                    _ => Err(error),
                })
            }
        }
    }
}
