//! Reading one output of a command.

use std::cell::RefCell;
use std::io;

use tokio::net::unix::pipe;

use super::output::Output;

pub const READ_SIZE: usize = 64 << 10;

/// A pipe or a terminal, and what has been kept of it.
pub struct Tap {
    pub source: Option<pipe::Receiver>,
    pub is_terminal: bool,
    pub output: RefCell<Output>,
}

impl Tap {
    /// The next bytes, or `None` once nothing holds the other end open.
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

    /// What is waiting at this moment, and no more: a child that never stops writing cannot hold up the
    /// report of its parent's exit.
    pub fn take_waiting(&self) -> Vec<u8> {
        let Some(source) = &self.source else { return Vec::new() };
        // A terminal counts only what has passed its first buffer.
        let waiting = match self.is_terminal {
            true => 2 * READ_SIZE,
            false => {
                rustix::io::ioctl_fionread(source).ok().and_then(|size| size.try_into().ok()).unwrap_or(0)
            }
        };
        let (mut bytes, mut filled) = (vec![0; waiting], 0);
        while let Some(Ok(read @ 1..)) =
            (filled < waiting).then(|| rustix::io::read(source, &mut bytes[filled..]))
        {
            filled += read;
        }
        bytes.truncate(filled);
        bytes
    }
}
