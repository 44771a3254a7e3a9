//! Telling the host what changes in a folder and beneath it, by inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::net::unix::pipe;

use super::transfer::INCOMING_PREFIX;
use crate::wire::{Change, Channel, Failure, FailureKind, Reply};

const MAX_FOLDERS: usize = 8192;
/// The most changes that are held at once. Any more become one `Missed`.
const MAX_CHANGES: usize = 20_000;
/// So many of the longest paths fit in a frame.
const BATCH: usize = 64;
/// Writes within this time are reported as one.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// Whether what a folder holds when its watch begins is reported as created.
#[derive(Clone, Copy, PartialEq)]
enum Contents {
    Existing,
    /// The folder is new, and may have been filled before its watch began.
    New,
}

struct Observer {
    /// The inotify descriptor. It is no pipe, but is waited for as one.
    queue: pipe::Receiver,
    top: PathBuf,
    skip: Vec<String>,
    /// Each watch's path from the top.
    folders: HashMap<i32, PathBuf>,
    changes: Vec<(Change, String)>,
}

/// Reports the changes beneath `top`, until the host hangs up or the folder goes.
pub async fn observe(top: PathBuf, skip: Vec<String>, channel: &mut Channel) -> Result<Reply, Failure> {
    let failed = |error: io::Error| Failure::io(top.display(), error);
    let queue = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).map_err(io::Error::from);
    let queue = queue.and_then(pipe::Receiver::from_owned_fd_unchecked).map_err(failed)?;
    let real = top.canonicalize().map_err(failed)?;
    let mut observer = Observer { queue, top: real, skip, folders: HashMap::new(), changes: Vec::new() };
    observer.add(PathBuf::new(), Contents::Existing)?;
    channel.tx.send(&Reply::Done).await?;
    while !observer.folders.is_empty() {
        tokio::select! {
            ready = observer.queue.readable() => ready.map_err(failed)?,
            () = channel.rx.hung_up() => break,
        }
        // This clears the readiness, so that only a new event makes the descriptor ready again.
        let _ = observer.queue.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        let mut is_empty = false;
        while !is_empty {
            tokio::time::sleep(DEBOUNCE).await;
            is_empty = observer.drain()?;
            for batch in std::mem::take(&mut observer.changes).chunks(BATCH) {
                channel.tx.send(&Reply::Changed(batch.into())).await?;
            }
        }
    }
    Ok(Reply::Done)
}

impl Observer {
    /// Watches a folder and all the folders beneath it.
    fn add(&mut self, folder: PathBuf, contents: Contents) -> Result<(), Failure> {
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY;
        let events = events | WatchFlags::ATTRIB | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        let mut pending = vec![folder];
        while let Some(folder) = pending.pop() {
            let path = self.top.join(&folder);
            if folder.file_name().is_some_and(|name| self.skip.iter().any(|skipped| name == &**skipped)) {
                continue;
            }
            match inotify::add_watch(&self.queue, &path, events) {
                Ok(watch) if self.folders.len() < MAX_FOLDERS => self.folders.insert(watch, folder.clone()),
                Ok(_) | Err(Errno::NOSPC) => {
                    let cause = format!("at most {MAX_FOLDERS} folders can be watched; name some in `skip`");
                    return Err(Failure::new(FailureKind::Invalid, cause));
                }
                Err(error) if self.folders.is_empty() => return Err(Failure::io(path.display(), error)),
                // The folder has gone again, or is closed to commands too.
                Err(_) => continue,
            };
            for child in fs::read_dir(path).into_iter().flatten().flatten() {
                let inner = folder.join(child.file_name());
                if contents == Contents::New {
                    self.record(Change::Created, &inner);
                }
                pending.extend(child.file_type().is_ok_and(|kind| kind.is_dir()).then_some(inner));
            }
        }
        Ok(())
    }

    /// Reads some of the queue. Returns true if the queue is now empty.
    fn drain(&mut self) -> Result<bool, Failure> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
        let mut events = Vec::new();
        while (events.len() < MAX_CHANGES || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
            events.push((event.wd(), event.events(), name));
        }
        let is_all = events.len() < MAX_CHANGES;
        events
            .into_iter()
            .try_for_each(|(watch, flags, name)| self.handle_event(watch, flags, name.as_deref()))?;
        Ok(is_all)
    }

    fn handle_event(&mut self, watch: i32, flags: ReadFlags, name: Option<&OsStr>) -> Result<(), Failure> {
        let is_folder = flags.contains(ReadFlags::ISDIR);
        match self.folders.get(&watch).zip(name).map(|(folder, name)| folder.join(name)) {
            None if flags.contains(ReadFlags::QUEUE_OVERFLOW) => {
                self.record(Change::Missed, Path::new(""));
                self.add(PathBuf::new(), Contents::Existing)?;
            }
            None if flags.contains(ReadFlags::IGNORED) => {
                if let Some(top) = self.folders.remove(&watch).filter(|folder| folder.as_os_str().is_empty())
                {
                    self.record(Change::Removed, &top);
                    self.folders.clear();
                }
            }
            Some(path) if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) => {
                self.record(Change::Created, &path);
                if is_folder {
                    self.add(path, Contents::New)?;
                }
            }
            Some(path) if flags.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) => {
                self.record(Change::Removed, &path);
                if is_folder {
                    for (watch, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                        // The kernel has removed the watch already if the folder was deleted.
                        let _ = inotify::remove_watch(&self.queue, watch);
                    }
                }
            }
            Some(path) => self.record(Change::Modified, &path),
            None => {}
        }
        Ok(())
    }

    fn record(&mut self, change: Change, path: &Path) {
        let change = (change, path.to_string_lossy().into_owned());
        let is_ours =
            path.file_name().is_some_and(|name| name.as_bytes().starts_with(INCOMING_PREFIX.as_bytes()));
        match self.changes.len() {
            _ if is_ours || self.changes.last() == Some(&change) => {}
            ..MAX_CHANGES => self.changes.push(change),
            MAX_CHANGES => self.changes.push((Change::Missed, String::new())),
            _ => {}
        }
    }
}
