//! The sending end of a streamed result. It moves at its reader's pace, so no call holds more than a few chunks.

use tokio::sync::mpsc;

use crate::api::{Error, Parcel, Result};

#[derive(Clone)]
pub struct ParcelSender(mpsc::Sender<Parcel>);

impl ParcelSender {
    pub fn channel() -> (Self, mpsc::Receiver<Parcel>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    pub async fn send(&self, parcel: Parcel) -> Result<()> {
        self.0.send(parcel).await.map_err(|_| cancelled())
    }
}

/// Returns the error of a call whose client has gone.
pub fn cancelled() -> Error {
    Error::unavailable("the call was cancelled")
}
