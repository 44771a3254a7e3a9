//! Reading a request's body within its limits, and bounding a response's life.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::reply::{closing, come_back, is_event_stream, refusal};
use crate::api::Error;
use crate::frontends::mcp::MAX_MESSAGE;

/// For a whole body, or for each part of an upload.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long the rest of a refused body is read. A client that is cut off in mid-send never sees the answer.
const DRAINED_FOR: Duration = Duration::from_secs(2);

pub fn incomplete() -> Error {
    Error::invalid("the body did not arrive whole. Send it again")
}

/// With its share of `room`, which counts bytes.
pub async fn gather(
    headers: &HeaderMap,
    mut body: Body,
    room: &Arc<Semaphore>,
) -> Result<(Bytes, Option<OwnedSemaphorePermit>), Box<Response>> {
    let (mut bytes, mut held) = (Vec::new(), None::<OwnedSemaphorePermit>);
    let late = || refusal(StatusCode::REQUEST_TIMEOUT, incomplete());
    let read = async {
        while bytes.len() as u64 + body.size_hint().lower() <= MAX_MESSAGE as u64 {
            let data = match body.frame().await {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                Some(Err(_)) => return Some(late()),
                None => return None,
            };
            let Ok(share) = room.clone().try_acquire_many_owned(data.len().try_into().unwrap_or(u32::MAX))
            else {
                return Some(come_back(Error::limit(
                    "too many of your large requests are under way. Send fewer at once",
                )));
            };
            match &mut held {
                Some(earlier) => earlier.merge(share),
                None => held = Some(share),
            }
            bytes.extend_from_slice(&data);
        }
        let error = Error::limit(format!(
            "the message is over the limit of {} MiB. Send less at once",
            MAX_MESSAGE >> 20
        ));
        Some(refusal(StatusCode::PAYLOAD_TOO_LARGE, error))
    };
    match timeout(PATIENCE, read).await.unwrap_or_else(|_| Some(late())) {
        None => Ok((bytes.into(), held)),
        Some(refusal) => {
            if !(headers.contains_key(header::EXPECT) && bytes.is_empty()) {
                discard(&mut body).await;
            }
            Err(closing(refusal).into())
        }
    }
}

pub async fn discard(body: &mut Body) {
    let _ = timeout(DRAINED_FOR, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}

/// Keeps `held` for as long as the body lasts, and cuts that off at `end`.
pub fn bound(response: Response, held: impl Send + Unpin + 'static, end: BoxFuture<'static, ()>) -> Response {
    let may_end = is_event_stream(&response);
    response.map(|body| Body::new(Bounded { body, end, may_end, _held: held }))
}

struct Bounded<T> {
    body: Body,
    end: BoxFuture<'static, ()>,
    /// Any other body must be seen to be cut short.
    may_end: bool,
    _held: T,
}

impl<T: Unpin> HttpBody for Bounded<T> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.end.as_mut().poll(cx).is_pending() {
            return Pin::new(&mut self.body).poll_frame(cx);
        }
        (self.body, self.end) = (Body::empty(), Box::pin(std::future::pending()));
        Poll::Ready((!self.may_end).then(|| Err(axum::Error::new("it was cut off"))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
