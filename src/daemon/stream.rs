//! A front end's end of a streamed call. Dropping it cancels the call.

use futures_util::StreamExt;

use super::protocol::{Event, parse};
use crate::api::{Error, Parcel, Progress, Result};
use crate::wire::{self, Channel, Input, Receiver};

pub struct Stream {
    pub(super) channel: Channel,
    /// What to say if the daemon goes.
    pub(super) lost: Error,
}

pub enum Next {
    Parcel(Parcel),
    Progress(Progress),
    /// The result as JSON. Nothing follows it, or an error.
    Done(String),
}

impl Stream {
    pub async fn next(&mut self) -> Result<Next> {
        next(&mut self.channel.rx, &self.lost).await
    }

    /// Returns the first parcel, or why the call was refused.
    pub async fn opening(&mut self) -> Result<Parcel> {
        loop {
            match self.next().await? {
                Next::Parcel(parcel) => return Ok(parcel),
                Next::Progress(_) => {}
                Next::Done(_) => return Err(Error::unavailable("the sandbox sent nothing. Try again")),
            }
        }
    }

    /// Sends an upload's content, and returns the result as JSON. After an error in `content`, nothing is kept.
    pub async fn upload(
        mut self,
        content: impl futures_util::Stream<Item = Result<impl AsRef<[u8]>>>,
    ) -> Result<String> {
        let Channel { tx, rx, .. } = &mut self.channel;
        let mut content = std::pin::pin!(content);
        // A send fails only if the call has ended, and then its result says why.
        let feed = async {
            while let Some(bytes) = content.next().await.transpose()? {
                for chunk in bytes.as_ref().chunks(wire::CHUNK) {
                    tx.send(&Input::Data(chunk.to_vec().into())).await.ok();
                }
            }
            tx.send(&Input::End).await.ok();
            std::future::pending().await
        };
        let result = async {
            loop {
                if let Next::Done(result) = next(rx, &self.lost).await? {
                    return Ok(result);
                }
            }
        };
        tokio::select! {
            biased;
            result = result => result,
            broken = feed => broken,
        }
    }
}

async fn next(rx: &mut Receiver, lost: &Error) -> Result<Next> {
    match rx.receive().await {
        Ok(Event::Parcel(parcel)) => Ok(Next::Parcel(parcel)),
        Ok(Event::Progress(progress)) => parse(&progress).map(Next::Progress),
        Ok(Event::Done(result)) => result.map(Next::Done),
        _ => Err(lost.clone()),
    }
}
