//! Reads a request's body within its limits, and bounds how long a response's body lasts.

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

use super::reply::{close_connection, error_response, is_event_stream, retry_later};
use crate::api::Error;
use crate::frontends::mcp::MAX_MESSAGE;

/// How long a whole body, or each part of an upload, may take to arrive.
pub const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the rest of a refused body is read. A client that is cut off in mid-send never sees the answer.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub fn incomplete() -> Error {
    Error::invalid("the body did not arrive whole. Send it again")
}

/// Reads a whole body. Returns it with a permit for its size from `budget`, which counts bytes.
pub async fn read_whole(
    headers: &HeaderMap,
    mut body: Body,
    budget: &Arc<Semaphore>,
) -> Result<(Bytes, Option<OwnedSemaphorePermit>), Box<Response>> {
    let mut bytes = Vec::new();
    let mut held: Option<OwnedSemaphorePermit> = None;
    let timed_out = || error_response(StatusCode::REQUEST_TIMEOUT, incomplete());
    let read = async {
        while bytes.len() as u64 + body.size_hint().lower() <= MAX_MESSAGE as u64 {
            let data = match body.frame().await {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                Some(Err(_)) => return Some(timed_out()),
                None => return None,
            };
            let Ok(permit) = budget.clone().try_acquire_many_owned(data.len().try_into().unwrap_or(u32::MAX))
            else {
                return Some(retry_later(Error::limit(
                    "too many of your large requests are under way. Send fewer at once",
                )));
            };
            match &mut held {
                Some(earlier) => earlier.merge(permit),
                None => held = Some(permit),
            }
            bytes.extend_from_slice(&data);
        }
        let error = Error::limit(format!(
            "the message is over the limit of {} MiB. Send less at once",
            MAX_MESSAGE >> 20
        ));
        Some(error_response(StatusCode::PAYLOAD_TOO_LARGE, error))
    };
    match timeout(READ_TIMEOUT, read).await.unwrap_or_else(|_| Some(timed_out())) {
        None => Ok((bytes.into(), held)),
        Some(response) => {
            if !(headers.contains_key(header::EXPECT) && bytes.is_empty()) {
                discard(&mut body).await;
            }
            Err(close_connection(response).into())
        }
    }
}

/// Reads and drops the rest of a body, but gives up after a short time.
pub async fn discard(body: &mut Body) {
    let _ = timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}

/// Keeps `held` for as long as the body lasts, and cuts that off at `end`.
pub fn bound(response: Response, held: impl Send + Unpin + 'static, end: BoxFuture<'static, ()>) -> Response {
    let may_end = is_event_stream(&response);
    response.map(|body| Body::new(Bounded { body, end, may_end, _held: held }))
}

struct Bounded<T> {
    body: Body,
    end: BoxFuture<'static, ()>,
    /// Whether the body may end cleanly, as an event stream may. Any other body ends in an error, so that the client
    /// sees the cut.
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
        self.body = Body::empty();
        self.end = Box::pin(std::future::pending());
        Poll::Ready((!self.may_end).then(|| Err(axum::Error::new("it was cut off"))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
