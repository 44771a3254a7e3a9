//! Appends to the log. A record is in the file before its operation begins, and on disk soon after.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, SystemTime};

use super::{CURRENT, ChainPosition, FORMAT, HEAD, append_hash, parse_line, read_head};
use crate::api::SandboxId;
use crate::api::audit::{Event, Record};
use crate::util::{atomic_file, lock};

/// A file of this size is rotated: it is renamed to the number of its last record. No file is ever deleted.
const ROTATE_AT: u64 = if cfg!(test) { 2 << 10 } else { 64 << 20 };
/// A power cut loses at most this much of the log. A crash of the daemon alone loses nothing.
const SYNC_EVERY: Duration = Duration::from_millis(500);
/// This much of the file's end is read to find its last record. It is more than the longest record.
const TAIL: u64 = 2 << 20;
/// The head is always this long, so one write within one sector replaces it.
const HEAD_SIZE: usize = 127;

pub struct AuditWriter {
    shared: Arc<Shared>,
    to_sync: mpsc::SyncSender<()>,
}

pub struct WrittenRecord {
    pub record: Record,
    pub line: Vec<u8>,
}

struct Shared {
    folder: PathBuf,
    /// The current file, or `None` until the first use opens it.
    chain: Mutex<Option<Chain>>,
    /// The sequence number in the head file.
    anchored: Mutex<u64>,
}

struct Chain {
    tip: ChainPosition,
    file: Arc<File>,
    inode: u64,
    size: u64,
}

impl AuditWriter {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let shared =
            Arc::new(Shared { folder: folder.into(), chain: Mutex::new(None), anchored: Mutex::new(0) });
        let (to_sync, written) = mpsc::sync_channel(1);
        let weak = Arc::downgrade(&shared);
        std::thread::Builder::new().name("audit-sync".into()).spawn(move || {
            for () in written {
                if let Some(Err(error)) = weak.upgrade().map(|shared| shared.sync()) {
                    tracing::error!(%error, "the audit log was not synced");
                }
                std::thread::sleep(SYNC_EVERY);
            }
        })?;
        Ok(Self { shared, to_sync })
    }

    pub fn folder(&self) -> &Path {
        &self.shared.folder
    }

    pub fn write(
        &self,
        project: &str,
        sandbox: Option<&SandboxId>,
        event: Event,
    ) -> io::Result<WrittenRecord> {
        let written = self.shared.with_chain(|chain| chain.append(project, sandbox, event))?;
        // A full queue already holds a sync that will cover this write.
        let _ = self.to_sync.try_send(());
        Ok(written)
    }

    /// Syncs all records to disk, and updates the head file.
    pub fn sync(&self) -> io::Result<()> {
        self.shared.with_chain(|_| Ok(()))?;
        self.shared.sync()
    }
}

impl Drop for AuditWriter {
    fn drop(&mut self) {
        // The records are in the file even if this sync fails, and the next daemon moves the head on.
        let _ = self.shared.sync();
        // A sync that the background thread has begun must not write the head once another daemon may own the log.
        *lock(&self.shared.anchored) = u64::MAX;
    }
}

impl Shared {
    fn with_chain<T>(&self, work: impl FnOnce(&mut Chain) -> io::Result<T>) -> io::Result<T> {
        let mut slot = lock(&self.chain);
        let path = self.folder.join(CURRENT);
        let chain = match &mut *slot {
            Some(chain) => chain,
            None => slot.insert(self.recover()?),
        };
        if chain.size >= ROTATE_AT && chain.is_at(&path) {
            self.anchor(&chain.file, &chain.tip)?;
            fs::rename(&path, self.folder.join(format!("{:016}.jsonl", chain.tip.seq)))?;
        }
        // If someone has moved, replaced or changed the file, records still go where they will be looked for.
        if !chain.is_at(&path) {
            *chain = Chain::open(&path, chain.tip.clone())?;
            chain.end_line()?;
        }
        work(chain)
    }

    /// Opens the chain where an earlier daemon left it, and drops what a crash left half written.
    fn recover(&self) -> io::Result<Chain> {
        let head = read_head(&self.folder)?;
        let mut chain = Chain::open(&self.folder.join(CURRENT), head.clone().unwrap_or_default())?;
        let mut tail = vec![0; usize::try_from(chain.size.min(TAIL)).map_err(io::Error::other)?];
        let start = chain.size - tail.len() as u64;
        chain.file.read_exact_at(&mut tail, start)?;
        // A power cut can leave zeros where lines were, and any crash half a line.
        let before_zeros = &tail[..memchr::memchr(0, &tail).unwrap_or(tail.len())];
        let whole = &before_zeros[..memchr::memrchr(b'\n', before_zeros).map_or(0, |end| end + 1)];
        let last = whole
            .split_inclusive(|&byte| byte == b'\n')
            .rev()
            .find_map(parse_line)
            .map(|(link, _)| link.tip());
        let is_beyond_head = match &last {
            Some(last) => last.seq >= chain.tip.seq,
            // Either the file was begun just before the crash, or the anchored record is the damaged one.
            None => {
                start == 0
                    && (chain.tip.seq == 0
                        || self.folder.join(format!("{:016}.jsonl", chain.tip.seq)).exists())
            }
        };
        chain.tip = last.filter(|last| last.seq > chain.tip.seq).unwrap_or(chain.tip);
        let dropped_bytes = (tail.len() - whole.len()) as u64;
        if dropped_bytes > 0 && is_beyond_head {
            chain.size -= dropped_bytes;
            chain.file.set_len(chain.size)?;
            chain.append("", None, Event::Recovered { dropped_bytes })?;
        }
        chain.end_line()?;
        if head.is_none() {
            if chain.size > 0 || fs::read_dir(&self.folder)?.count() > 1 {
                chain.append("", None, Event::Unanchored)?;
            }
            self.anchor(&chain.file, &chain.tip)?;
        }
        Ok(chain)
    }

    fn sync(&self) -> io::Result<()> {
        let latest = lock(&self.chain).as_ref().map(|chain| (chain.file.clone(), chain.tip.clone()));
        latest.map_or(Ok(()), |(file, tip)| self.anchor(&file, &tip))
    }

    /// Syncs the file, and then writes `tip` to the head. The head never runs ahead of the disk, so a power cut is not
    /// mistaken for tampering.
    fn anchor(&self, file: &File, tip: &ChainPosition) -> io::Result<()> {
        file.sync_data()?;
        let mut anchored = lock(&self.anchored);
        if tip.seq >= *anchored {
            let text = format!(r#"{{"v":{FORMAT},"seq":{},"hash":"{}"}}"#, tip.seq, tip.hash);
            let head =
                File::options().write(true).create(true).truncate(false).open(self.folder.join(HEAD))?;
            head.write_all_at(format!("{text:HEAD_SIZE$}\n").as_bytes(), 0)?;
            head.sync_data()?;
            *anchored = tip.seq;
        }
        Ok(())
    }
}

impl Chain {
    fn open(path: &Path, tip: ChainPosition) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other(format!("{CURRENT} is not a regular file")));
        } else if let Some(folder) = path.parent().filter(|_| metadata.len() == 0) {
            atomic_file::sync_folder(folder)?;
        }
        Ok(Self { tip, file: Arc::new(file), inode: metadata.ino(), size: metadata.len() })
    }

    /// Returns whether `path` is still this file, at the size that this writer left it.
    fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found| (found.ino(), found.len()) == (self.inode, self.size))
    }

    fn end_line(&mut self) -> io::Result<()> {
        let mut last = [b'\n'];
        self.file.read_at(&mut last, self.size.saturating_sub(1))?;
        if last == [b'\n'] { Ok(()) } else { self.add(b"\n") }
    }

    fn append(
        &mut self,
        project: &str,
        sandbox: Option<&SandboxId>,
        event: Event,
    ) -> io::Result<WrittenRecord> {
        let record = Record {
            v: FORMAT,
            seq: self.tip.seq + 1,
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            project: project.into(),
            sandbox_id: sandbox.cloned(),
            event,
            prev: self.tip.hash.clone(),
        };
        let mut line = serde_json::to_vec(&record)?;
        let hash = append_hash(&mut line);
        self.add(&line)?;
        self.tip = ChainPosition { seq: record.seq, hash };
        Ok(WrittenRecord { record, line })
    }

    /// Appends all of the bytes or none of them, even on a full disk.
    fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        (&*self.file).write_all(bytes).inspect_err(|_| drop(self.file.set_len(self.size)))?;
        self.size += bytes.len() as u64;
        Ok(())
    }
}
