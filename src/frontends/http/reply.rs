//! Converts results and errors into HTTP responses.

use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};

use crate::api::{Code, Error, Result};

pub fn status_of(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Denied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Conflict | Code::ApprovalPending => StatusCode::CONFLICT,
        Code::LimitExceeded => StatusCode::TOO_MANY_REQUESTS,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        error_response(status_of(self.code), self)
    }
}

pub fn error_response(status: StatusCode, error: Error) -> Response {
    let mut response = (status, json_text(serde_json::json!(error).to_string())).into_response();
    response.extensions_mut().insert(error.code);
    response
}

/// Refuses a request that was not processed, and that may be sent again as it is.
pub fn retry_later(error: Error) -> Response {
    ([(header::RETRY_AFTER, "1")], error).into_response()
}

/// Closes the connection after this response, so that a refused client holds none open.
pub fn close_connection(mut response: Response) -> Response {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

pub fn json(result: &impl serde::Serialize) -> Result<Response> {
    serde_json::to_string(result).map(json_text).map_err(Error::internal)
}

pub fn json_text(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

pub fn is_event_stream(response: &Response) -> bool {
    response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
}
