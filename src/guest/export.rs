//! Sending what the sandbox has written to the host, as a tree.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags};

use crate::wire::{self, Area, CHUNK, Entry, EntryKind, Failure, Piece, Reply, Sender, Timestamp};

pub async fn send(folders: &[(Area, String)], tx: &mut Sender) -> Result<Reply, Failure> {
    for (area, folder) in folders {
        let base = super::folder_of(*area);
        let top = base.join(folder);
        let mut export = Export {
            area: *area,
            pending: vec![top.clone()],
            top,
            base,
            tx,
            batch: Vec::new(),
            linked: HashMap::new(),
            unlocked: Vec::new(),
        };
        export.run().await?;
    }
    if fs::read_dir("/dev/shm").is_ok_and(|mut entries| entries.next().is_some()) {
        tx.send(&Reply::Piece(Piece::Omitted("/dev/shm: it is memory, not disk".into()))).await?;
    }
    Ok(Reply::Piece(Piece::End))
}

struct Export<'a> {
    area: Area,
    base: PathBuf,
    top: PathBuf,
    pending: Vec<PathBuf>,
    tx: &'a mut Sender,
    batch: Vec<u8>,
    /// The first name of each file that has several.
    linked: HashMap<u64, Vec<u8>>,
    /// What was made readable for this export, and the mode to put back.
    unlocked: Vec<(PathBuf, Permissions)>,
}

impl Export<'_> {
    async fn run(&mut self) -> Result<(), Failure> {
        while let Some(path) = self.pending.pop() {
            match self.describe(&path) {
                Ok((entry, file)) => {
                    self.push(Piece::Entry(entry)).await?;
                    if let Some((file, size)) = file {
                        self.push_content(&path, file.take(size)).await?;
                    }
                }
                // A running command removed it meanwhile.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => self.push(Piece::Omitted(format!("{}: {error}", path.display()))).await?,
            }
        }
        Ok(self.tx.send_encoded(&self.batch).await?)
    }

    fn describe(&mut self, path: &Path) -> io::Result<(Entry, Option<(File, u64)>)> {
        let metadata = fs::symlink_metadata(path)?;
        let relative =
            path.strip_prefix(&self.base).map_err(io::Error::other)?.as_os_str().as_bytes().to_vec();
        let mut content = None;
        let kind = if metadata.is_symlink() {
            EntryKind::Symlink(fs::read_link(path)?.into_os_string().into_vec())
        } else if path != self.top && is_mount(path) {
            return Err(io::Error::other("it belongs to the template"));
        } else if metadata.is_dir() {
            self.unlock(path, &metadata, Access::READ_OK | Access::EXEC_OK)?;
            let children =
                fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
            self.pending.extend(children.into_iter().filter(|child| child != Path::new(wire::SPOOL_FOLDER)));
            EntryKind::Folder
        } else if !metadata.is_file() {
            return Err(io::Error::other("a socket or pipe holds no data"));
        } else if let Some(original) = self.linked.get(&metadata.ino()) {
            EntryKind::HardLink(original.clone())
        } else {
            self.unlock(path, &metadata, Access::READ_OK)?;
            content = Some((super::files::open(path, File::options().read(true))?.0, metadata.len()));
            if metadata.nlink() > 1 {
                self.linked.insert(metadata.ino(), relative.clone());
            }
            EntryKind::File
        };
        let modified = Timestamp { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() };
        Ok((
            Entry { area: self.area, path: relative, kind, mode: metadata.mode() & 0o7777, modified },
            content,
        ))
    }

    fn unlock(&mut self, path: &Path, metadata: &Metadata, needed: Access) -> io::Result<()> {
        if rustix::fs::access(path, needed).is_err() {
            fs::set_permissions(path, Permissions::from_mode(metadata.mode() | 0o500))?;
            self.unlocked.push((path.to_owned(), metadata.permissions()));
        }
        Ok(())
    }

    async fn push_content(&mut self, path: &Path, mut content: io::Take<File>) -> Result<(), Failure> {
        while content.limit() > 0 {
            let mut chunk = Vec::with_capacity(content.limit().try_into().unwrap_or(CHUNK).min(CHUNK));
            let read = content.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
            if read.map_err(|error| Failure::io(path.display(), error))? == 0 {
                break;
            }
            self.push(Piece::Data(chunk)).await?;
        }
        Ok(())
    }

    async fn push(&mut self, piece: Piece) -> Result<(), wire::Error> {
        self.batch.extend(wire::encode(&Reply::Piece(piece))?);
        if self.batch.len() >= CHUNK / 4 {
            self.tx.send_encoded(&self.batch).await?;
            self.batch.clear();
        }
        Ok(())
    }
}

impl Drop for Export<'_> {
    fn drop(&mut self) {
        for (path, mode) in self.unlocked.drain(..).rev() {
            let _ = fs::set_permissions(path, mode);
        }
    }
}

fn is_mount(path: &Path) -> bool {
    let status = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
