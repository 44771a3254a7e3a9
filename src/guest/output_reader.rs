//! Reading one output of a command.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use tokio::net::unix::pipe;
use tokio::sync::Notify;

use super::output::Output;

pub const READ_SIZE: usize = 64 << 10;
/// How far a command may run ahead of its follower.
const MAX_LAG: usize = 4 * READ_SIZE;

/// A pipe or a terminal, and what has been kept of it.
pub struct OutputReader {
    pub source: Option<pipe::Receiver>,
    pub is_terminal: bool,
    pub output: RefCell<Output>,
    /// Notified when the output has grown, or a follower has moved.
    pub moved: Notify,
}

/// A follower's position in one output.
pub struct Cursor<'a> {
    reader: &'a OutputReader,
    position: Rc<Cell<u64>>,
}

impl Cursor<'_> {
    /// Returns the next bytes that begin before `end`, with their offset, and moves past them.
    pub fn advance(&self, end: u64) -> Option<(u64, Vec<u8>)> {
        let (offset, bytes) = self.reader.output.borrow().read(self.position.get(), READ_SIZE);
        if bytes.is_empty() || offset >= end {
            return None;
        }
        self.position.set(offset + bytes.len() as u64);
        self.reader.moved.notify_waiters();
        Some((offset, bytes))
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.reader.output.borrow_mut().unfollow(&self.position);
        self.reader.moved.notify_waiters();
    }
}

impl OutputReader {
    pub fn follow(&self, from: u64) -> Cursor<'_> {
        let position = self.output.borrow_mut().follow(from);
        self.moved.notify_waiters();
        Cursor { reader: self, position }
    }

    /// Keeps all further output, for as long as anything holds the other end.
    pub async fn keep_all(self: Rc<Self>) {
        while let Some(bytes) = self.next().await {
            self.keep(&bytes);
            tokio::task::yield_now().await;
            while self.output.borrow().lag() > MAX_LAG {
                self.moved.notified().await;
            }
        }
    }

    /// Keeps what is waiting, and returns the size of all output so far.
    pub fn catch_up(&self) -> u64 {
        self.keep(&self.take_waiting());
        self.output.borrow().total()
    }

    fn keep(&self, bytes: &[u8]) {
        self.output.borrow_mut().push(bytes);
        self.moved.notify_waiters();
    }

    /// Waits for the next bytes. Returns `None` once nothing holds the other end open.
    pub async fn next(&self) -> Option<Vec<u8>> {
        let source = self.source.as_ref()?;
        loop {
            source.readable().await.ok()?;
            let mut bytes = Vec::with_capacity(READ_SIZE);
            match source.try_read_buf(&mut bytes) {
                Ok(1..) => return Some(bytes),
                // A terminal that was closed once, and opened again, counts as ready for ever.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::task::yield_now().await,
                _ => return None,
            }
        }
    }

    /// Reads what is waiting at this moment, and no more, so that a child that never stops writing cannot hold up the
    /// report of its parent's exit.
    pub fn take_waiting(&self) -> Vec<u8> {
        let Some(source) = &self.source else { return Vec::new() };
        // A terminal counts only what has passed its first buffer.
        let waiting = if self.is_terminal {
            2 * READ_SIZE
        } else {
            rustix::io::ioctl_fionread(source).ok().and_then(|size| size.try_into().ok()).unwrap_or(0)
        };
        let mut bytes = vec![0; waiting];
        let mut filled = 0;
        while let Some(Ok(read @ 1..)) =
            (filled < waiting).then(|| rustix::io::read(source, &mut bytes[filled..]))
        {
            filled += read;
        }
        bytes.truncate(filled);
        bytes
    }
}
