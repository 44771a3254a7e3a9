//! Reads a request's body ahead, so that it can be shown to the user and then sent as it came.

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
use crate::egress::relay::{self, Body, BoxError};

/// The most bytes that one sandbox may have spooled at once.
pub const MAX_SPOOLED: usize = 512 << 20;
/// The most bytes of a body that are kept in memory. A larger body goes to a file that has no name.
const IN_MEMORY: usize = 64 << 10;
/// A body that pauses for this long is taken to be waiting for the server.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SpooledBody {
    spool: SpooledTempFile,
    pub size: usize,
    /// The unread part of the body. It is `None` once the whole body has been read.
    rest: Option<Body>,
    has_stalled: bool,
    quota: Arc<Semaphore>,
    reserved: Option<OwnedSemaphorePermit>,
}

impl SpooledBody {
    pub fn new(body: Body, folder: &Path, quota: Arc<Semaphore>) -> Self {
        let spool = tempfile::spooled_tempfile_in(IN_MEMORY, folder);
        Self { spool, size: 0, rest: Some(body), has_stalled: false, quota, reserved: None }
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Reads until `wanted` bytes are spooled, or until the body ends, stalls or exceeds the quota.
    pub async fn fill(&mut self, wanted: usize) -> Result<()> {
        self.spool.seek(io::SeekFrom::End(0)).map_err(spool_error)?;
        while let Some(rest) = self.rest.as_mut().filter(|_| self.size < wanted && !self.has_stalled) {
            match tokio::time::timeout(STALL_TIMEOUT, rest.frame()).await {
                Err(_) => self.has_stalled = true,
                Ok(None) => self.rest = None,
                Ok(Some(Err(_))) => return Err(Error::invalid("the request broke off")),
                Ok(Some(Ok(frame))) => self.append(&frame.into_data().unwrap_or_default())?,
            }
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.spool.write_all(bytes).map_err(spool_error)?;
        self.size += bytes.len();
        match (
            self.quota.clone().try_acquire_many_owned(bytes.len().try_into().unwrap_or(u32::MAX)),
            &mut self.reserved,
        ) {
            (Ok(more), Some(reserved)) => reserved.merge(more),
            (Ok(first), reserved) => *reserved = Some(first),
            (Err(_), _) => self.has_stalled = true,
        }
        Ok(())
    }

    /// Returns a reader of what has been spooled, from its start.
    pub fn reader(&mut self) -> Result<impl BufRead + use<'_>> {
        self.spool.rewind().map_err(spool_error)?;
        Ok(BufReader::with_capacity(IN_MEMORY, &mut self.spool))
    }

    /// Does as [`Self::reader`], but decompresses gzip.
    pub fn plain(&mut self) -> Result<Box<dyn BufRead + '_>> {
        let mut reader = self.reader()?;
        Ok(match reader.fill_buf().map_err(spool_error)? {
            [0x1f, 0x8b, ..] => {
                Box::new(BufReader::new(MultiGzDecoder::new(reader).take(MAX_SPOOLED as u64)))
            }
            _ => Box::new(reader),
        })
    }

    pub fn beginning(&mut self, most: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        // What is spooled may end in the middle of a compressed block, so an error only ends the reading.
        let _ = self.plain()?.take(most as u64).read_to_end(&mut bytes);
        Ok(bytes)
    }

    pub fn into_body(self) -> Result<Body> {
        let Self { mut spool, size, rest, reserved, .. } = self;
        if size == 0 {
            return Ok(rest.unwrap_or_else(relay::empty));
        }
        spool.rewind().map_err(spool_error)?;
        let chunks = std::iter::from_fn(move || {
            let mut chunk = Vec::with_capacity(IN_MEMORY);
            match (&mut spool).take(IN_MEMORY as u64).read_to_end(&mut chunk) {
                Ok(0) => None,
                read => Some(read.map(|_| Frame::data(Bytes::from(chunk))).map_err(BoxError::from)),
            }
        });
        let frames = stream::iter(chunks).chain(BodyStream::new(rest.unwrap_or_else(relay::empty)));
        Ok(relay::holding(StreamBody::new(frames), reserved))
    }
}

pub fn spool_error(error: io::Error) -> Error {
    Error::unavailable(format!(
        "the request cannot be held for the user to see: {error}. Free some space on the host"
    ))
}
