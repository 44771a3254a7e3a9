//! Reads requests and writes responses in the forms that Docker's clients use.

use std::convert::Infallible;

use futures_util::{FutureExt, Stream, StreamExt};
use http::header::{HeaderMap, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::upgrade::OnUpgrade;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{self, Code, Error, Result};
use crate::egress::relay::{self, Body, HEAD_TIMEOUT};

pub const API_VERSION: &str = "1.47";
const MAX_JSON: usize = 1 << 20;

pub type Reply = Response<Body>;

pub struct Call {
    pub method: Method,
    /// The path, decoded and without the API's version.
    pub path: String,
    query: Vec<(String, String)>,
    pub headers: HeaderMap,
    pub upgrade: OnUpgrade,
    pub body: Body,
}

impl Call {
    pub fn new(mut request: Request<Incoming>) -> Self {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let path = path
            .strip_prefix("/v1.")
            .map_or(path, |rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
        Self {
            path: percent_encoding::percent_decode_str(path).decode_utf8_lossy().into(),
            query: url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            method: head.method,
            headers: head.headers,
            upgrade,
            body: relay::boxed(body),
        }
    }

    /// Returns a parameter of the query, which is empty if it is missing.
    pub fn text(&self, name: &str) -> &str {
        self.query.iter().find(|(known, _)| known == name).map_or("", |(_, value)| value)
    }

    pub fn flag(&self, name: &str) -> bool {
        !["", "0", "no", "false", "none"].contains(&&*self.text(name).to_ascii_lowercase())
    }

    pub async fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let body = relay::boxed(Limited::new(std::mem::replace(&mut self.body, relay::empty()), MAX_JSON));
        let read = tokio::time::timeout(HEAD_TIMEOUT, body.collect().boxed())
            .await
            .ok()
            .and_then(std::result::Result::ok);
        let bytes = read
            .ok_or_else(|| Error::limit(format!("the request broke off, or is over {} MiB", MAX_JSON >> 20)))?
            .to_bytes();
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(malformed)
    }
}

pub fn malformed(error: serde_json::Error) -> Error {
    Error::invalid(format!(
        "the request is not the JSON that Docker takes: {}",
        api::abridged(&error.to_string(), 300)
    ))
}

/// Clients recognise this wording.
pub fn no_such(kind: &str, name: &str) -> Error {
    Error::not_found(format!("No such {kind}: {}", api::abridged(name, 200)))
}

pub fn with_body(status: StatusCode, kind: &'static str, body: Body) -> Reply {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    for (name, value) in [("content-type", kind), ("api-version", API_VERSION), ("ostype", "linux")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn status(status: StatusCode) -> Reply {
    with_body(status, "text/plain", relay::empty())
}

pub fn done() -> Reply {
    status(StatusCode::NO_CONTENT)
}

fn json_with(status: StatusCode, value: &Value) -> Reply {
    with_body(status, "application/json", relay::boxed(Full::from(format!("{value}\n"))))
}

pub fn ok(value: impl Into<Value>) -> Reply {
    json_with(StatusCode::OK, &value.into())
}

pub fn created(value: &Value) -> Reply {
    json_with(StatusCode::CREATED, value)
}

pub fn streamed(kind: &'static str, chunks: impl Stream<Item = Vec<u8>> + Send + 'static) -> Reply {
    let frames = chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(Bytes::from(chunk))));
    with_body(StatusCode::OK, kind, relay::boxed(StreamBody::new(frames)))
}

pub fn json_lines(values: impl Stream<Item = Value> + Send + 'static) -> Reply {
    streamed("application/json", values.map(|value| format!("{value}\n").into()))
}

pub fn failure(error: &Error) -> Reply {
    let status = match error.code {
        Code::InvalidArgument | Code::LimitExceeded => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Denied | Code::ApprovalPending => StatusCode::FORBIDDEN,
        Code::Conflict => StatusCode::CONFLICT,
        Code::Unavailable | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    };
    json_with(status, &json!({"message": error.message}))
}
