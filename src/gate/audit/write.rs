//! Appending to the log. A record is in the file before its act begins, and on disk soon after.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, SystemTime};

use super::{CURRENT, FORMAT, HEAD, Tip, read_head, seal, unseal};
use crate::api::SandboxId;
use crate::api::audit::{Event, Record};
use crate::util::lock;

/// A file this large is set aside under the number of its last record. None is ever deleted.
const ROTATE_AT: u64 = if cfg!(test) { 2 << 10 } else { 64 << 20 };
/// The most that a power cut can lose. A crash of the daemon alone loses nothing.
const SYNC_EVERY: Duration = Duration::from_millis(500);
/// How much of the file's end is read to find its last record. It is more than the longest.
const TAIL: u64 = 2 << 20;
/// The head is always this long, so one write within one sector replaces it.
const HEAD_SIZE: usize = 127;

pub struct Audit {
    shared: Arc<Shared>,
    to_sync: mpsc::SyncSender<()>,
}

pub struct Written {
    pub record: Record,
    pub line: Vec<u8>,
}

struct Shared {
    folder: PathBuf,
    /// `None` until the log has been opened.
    chain: Mutex<Option<Chain>>,
    /// The number in the head.
    anchored: Mutex<u64>,
}

struct Chain {
    tip: Tip,
    file: Arc<File>,
    inode: u64,
    size: u64,
}

impl Audit {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let shared =
            Arc::new(Shared { folder: folder.into(), chain: Mutex::new(None), anchored: Mutex::new(0) });
        let ((to_sync, written), weak) = (mpsc::sync_channel(1), Arc::downgrade(&shared));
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

    pub fn write(&self, project: &str, sandbox: Option<&SandboxId>, event: Event) -> io::Result<Written> {
        let written = self.shared.with_chain(|chain| chain.append(project, sandbox, event))?;
        // A full queue already holds a sync that will cover this write.
        let _ = self.to_sync.try_send(());
        Ok(written)
    }

    /// Puts all that was written on disk, and under the head.
    pub fn sync(&self) -> io::Result<()> {
        self.shared.with_chain(|_| Ok(()))?;
        self.shared.sync()
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        let _ = self.shared.sync();
        // A sync that its thread has begun must not write the head once the log may be another's.
        *lock(&self.shared.anchored) = u64::MAX;
    }
}

impl Shared {
    fn with_chain<T>(&self, work: impl FnOnce(&mut Chain) -> io::Result<T>) -> io::Result<T> {
        let (mut slot, path) = (lock(&self.chain), self.folder.join(CURRENT));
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

    /// Takes up the chain where an earlier daemon left it.
    fn recover(&self) -> io::Result<Chain> {
        let head = read_head(&self.folder)?;
        let mut chain = Chain::open(&self.folder.join(CURRENT), head.clone().unwrap_or_default())?;
        let mut tail = vec![0; usize::try_from(chain.size.min(TAIL)).map_err(io::Error::other)?];
        let start = chain.size - tail.len() as u64;
        chain.file.read_exact_at(&mut tail, start)?;
        // A power cut can leave zeros where lines were, and any crash half a line.
        let unspoilt = &tail[..memchr::memchr(0, &tail).unwrap_or(tail.len())];
        let whole = &unspoilt[..memchr::memrchr(b'\n', unspoilt).map_or(0, |end| end + 1)];
        let last =
            whole.split_inclusive(|&byte| byte == b'\n').rev().find_map(unseal).map(|(link, _)| link.tip());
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

    /// The head never runs ahead of the disk, so a power cut is not taken for tampering.
    fn anchor(&self, file: &File, tip: &Tip) -> io::Result<()> {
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
    fn open(path: &Path, tip: Tip) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other(format!("{CURRENT} is not a regular file")));
        } else if let Some(folder) = path.parent().filter(|_| metadata.len() == 0) {
            File::open(folder)?.sync_all()?;
        }
        Ok(Self { tip, file: Arc::new(file), inode: metadata.ino(), size: metadata.len() })
    }

    fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found| (found.ino(), found.len()) == (self.inode, self.size))
    }

    fn end_line(&mut self) -> io::Result<()> {
        let mut last = [b'\n'];
        self.file.read_at(&mut last, self.size.saturating_sub(1))?;
        if last == [b'\n'] { Ok(()) } else { self.add(b"\n") }
    }

    fn append(&mut self, project: &str, sandbox: Option<&SandboxId>, event: Event) -> io::Result<Written> {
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
        let hash = seal(&mut line);
        self.add(&line)?;
        self.tip = Tip { seq: record.seq, hash };
        Ok(Written { record, line })
    }

    /// All of it or none, on a full disk too.
    fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        (&*self.file).write_all(bytes).inspect_err(|_| drop(self.file.set_len(self.size)))?;
        self.size += bytes.len() as u64;
        Ok(())
    }
}
