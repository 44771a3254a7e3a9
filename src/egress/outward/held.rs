//! A request's body, read ahead so that it can be shown to the user, and then sent as it came.

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Bytes, Frame};
use tempfile::SpooledTempFile;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::{Error, Result};
use crate::egress::relay::{self, Body, Fault};

/// All that one sandbox may have held at once.
pub const MAX_HELD: usize = 512 << 20;
/// The rest goes to a file that has no name.
const IN_MEMORY: usize = 64 << 10;
/// A body that pauses for this long is taken to be waiting for the server.
const PAUSE: Duration = Duration::from_secs(5);

pub struct Held {
    spool: SpooledTempFile,
    pub size: usize,
    /// `None` once all of it has been read.
    rest: Option<Body>,
    has_stalled: bool,
    room: Arc<Semaphore>,
    taken: Option<OwnedSemaphorePermit>,
}

impl Held {
    pub fn new(body: Body, folder: &Path, room: Arc<Semaphore>) -> Self {
        let spool = tempfile::spooled_tempfile_in(IN_MEMORY, folder);
        Self { spool, size: 0, rest: Some(body), has_stalled: false, room, taken: None }
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Reads until it has this much, or the body ends, stalls or has no more room.
    pub async fn fill(&mut self, wanted: usize) -> Result<()> {
        self.spool.seek(io::SeekFrom::End(0)).map_err(unkept)?;
        while let Some(rest) = self.rest.as_mut().filter(|_| self.size < wanted && !self.has_stalled) {
            match tokio::time::timeout(PAUSE, rest.frame()).await {
                Err(_) => self.has_stalled = true,
                Ok(None) => self.rest = None,
                Ok(Some(Err(_))) => return Err(Error::invalid("the request broke off")),
                Ok(Some(Ok(frame))) => self.keep(&frame.into_data().unwrap_or_default())?,
            }
        }
        Ok(())
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<()> {
        self.spool.write_all(bytes).map_err(unkept)?;
        self.size += bytes.len();
        match (
            self.room.clone().try_acquire_many_owned(bytes.len().try_into().unwrap_or(u32::MAX)),
            &mut self.taken,
        ) {
            (Ok(more), Some(taken)) => taken.merge(more),
            (Ok(first), taken) => *taken = Some(first),
            (Err(_), _) => self.has_stalled = true,
        }
        Ok(())
    }

    /// What has been read so far, from its start.
    pub fn reader(&mut self) -> Result<impl BufRead + use<'_>> {
        self.spool.rewind().map_err(unkept)?;
        Ok(BufReader::with_capacity(IN_MEMORY, &mut self.spool))
    }

    /// The same, unpacked if it is gzip.
    pub fn plain(&mut self) -> Result<Box<dyn BufRead + '_>> {
        let mut reader = self.reader()?;
        Ok(match reader.fill_buf().map_err(unkept)? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(reader).take(MAX_HELD as u64))),
            _ => Box::new(reader),
        })
    }

    pub fn beginning(&mut self, most: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        // What is held may end in the middle of a compressed block.
        let _ = self.plain()?.take(most as u64).read_to_end(&mut bytes);
        Ok(bytes)
    }

    pub fn into_body(self) -> Result<Body> {
        let Self { mut spool, size, rest, taken, .. } = self;
        if size == 0 {
            return Ok(rest.unwrap_or_else(relay::empty));
        }
        spool.rewind().map_err(unkept)?;
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::with_capacity(IN_MEMORY);
            match (&mut spool).take(IN_MEMORY as u64).read_to_end(&mut chunk) {
                Ok(0) => None,
                read => Some(read.map(|_| Frame::data(Bytes::from(chunk))).map_err(Fault::from)),
            }
        });
        let frames = stream::iter(chunks).chain(BodyStream::new(rest.unwrap_or_else(relay::empty)));
        Ok(relay::holding(StreamBody::new(frames), taken))
    }
}

pub fn unkept(error: io::Error) -> Error {
    Error::unavailable(format!(
        "the request cannot be held for the user to see: {error}. Free some space on the host"
    ))
}
