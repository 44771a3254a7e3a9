//! The audit log: JSON Lines, written before each act and synced to disk in batches.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::acts::Summary;
use crate::api::{Door, SandboxId};
use crate::threads::lock;

const FORMAT: u32 = 1;
pub const CURRENT: &str = "current.jsonl";
/// A file this large is set aside under the time's name. None is ever deleted.
const ROTATE_AT: u64 = 64 << 20;
/// The most that a power cut can lose. A crash of the daemon alone loses nothing.
const SYNC_EVERY: Duration = Duration::from_millis(500);

#[derive(Serialize)]
pub struct Record<'a> {
    v: u32,
    time: String,
    project: std::borrow::Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox_id: Option<&'a SandboxId>,
    #[serde(flatten)]
    event: Event<'a>,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "a record lives on the stack for one write")]
pub enum Event<'a> {
    Call {
        door: Door,
        tool: &'static str,
        arguments: Summary<'a>,
        decision: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        refusal: Option<String>,
    },
    Ended {
        cause: &'a str,
    },
}

impl<'a> Record<'a> {
    pub fn new(project: &'a Path, sandbox_id: Option<&'a SandboxId>, event: Event<'a>) -> Self {
        Self { v: FORMAT, time: now(), project: project.to_string_lossy(), sandbox_id, event }
    }
}

fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

pub struct Audit {
    folder: PathBuf,
    /// `None` after a failure, so that the next write starts afresh on a whole line.
    current: Mutex<Option<Current>>,
    to_sync: mpsc::SyncSender<Arc<File>>,
}

struct Current {
    file: Arc<File>,
    size: u64,
}

impl Audit {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let (to_sync, written) = mpsc::sync_channel::<Arc<File>>(1);
        std::thread::Builder::new().name("audit-sync".into()).spawn(move || {
            for file in written {
                if let Err(error) = file.sync_data() {
                    tracing::error!(%error, "the audit log was not synced");
                }
                std::thread::sleep(SYNC_EVERY);
            }
        })?;
        Ok(Self { folder: folder.to_owned(), current: Mutex::new(None), to_sync })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn write(&self, record: &Record<'_>) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        let mut slot = lock(&self.current);
        let mut current = match slot.take() {
            Some(full) if full.size >= ROTATE_AT => {
                full.file.sync_data()?;
                fs::rename(
                    self.folder.join(CURRENT),
                    self.folder.join(format!("{}.jsonl", now().replace(':', ""))),
                )?;
                self.reopen()?
            }
            Some(current) => current,
            None => self.reopen()?,
        };
        current.file.write_all(&line)?;
        current.size += line.len() as u64;
        // A full queue already holds a sync that will cover this write.
        let _ = self.to_sync.try_send(current.file.clone());
        *slot = Some(current);
        Ok(())
    }

    fn reopen(&self) -> io::Result<Current> {
        let mut file =
            File::options().read(true).append(true).create(true).open(self.folder.join(CURRENT))?;
        let size = file.metadata()?.len();
        let mut last = [b'\n'];
        file.read_at(&mut last, size.saturating_sub(1))?;
        if size > 0 && last != [b'\n'] {
            file.write_all(b"\n")?;
        }
        Ok(Current { file: Arc::new(file), size })
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        if let Ok(Some(current)) = self.current.get_mut() {
            let _ = current.file.sync_data();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(audit: &Audit) {
        audit.write(&Record::new(Path::new("/p"), None, Event::Ended { cause: "a\nb" })).unwrap();
    }

    #[test]
    fn a_torn_line_does_not_spoil_the_next_record() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(CURRENT), r#"{"v":1,"ti"#).unwrap();
        write(&Audit::open(folder.path()).unwrap());
        let log = fs::read_to_string(folder.path().join(CURRENT)).unwrap();
        let record: serde_json::Value = serde_json::from_str(log.lines().nth(1).unwrap()).unwrap();
        assert_eq!((&record["v"], &record["cause"]), (&1.into(), &"a\nb".into()));
    }

    #[test]
    fn a_full_file_is_set_aside_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join(CURRENT)).unwrap().set_len(ROTATE_AT).unwrap();
        let audit = Audit::open(folder.path()).unwrap();
        (0..2).for_each(|_| write(&audit));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
        assert_eq!(fs::read_to_string(folder.path().join(CURRENT)).unwrap().lines().count(), 1);
    }
}
