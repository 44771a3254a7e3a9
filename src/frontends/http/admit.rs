//! The middleware for every request but a public page's. It checks the token, the user's limits and the body's size.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use http::{HeaderMap, Method, StatusCode, header};

use super::auth::Validity;
use super::body;
use super::guard::single_header;
use super::observe::User;
use super::reply::{close_connection, error_response, is_event_stream, retry_later};
use super::server::{METADATA_PATH, ServerState};
use super::tenants::{MAX_REQUESTS, MAX_STREAMS, Tenant};
use crate::api::{Code, Error};

pub async fn admit(State(server): State<Arc<ServerState>>, request: Request, next: Next) -> Response {
    if server.drain.has_begun() {
        return close_connection(retry_later(Error::unavailable("the server is shutting down. Try again")));
    }
    let given =
        single_header(request.headers(), &header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let token = given
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token.trim());
    let (identity, validity) = match server.auth.identify(token).await {
        Ok(known) => known,
        Err(error) if error.code == Code::Denied => {
            return close_connection(challenge(&server, request.headers(), request.uri().path(), error));
        }
        Err(error) => return error.into_response(),
    };
    let user = User(identity.name());
    let mut response = match server.tenants.get(identity) {
        Ok(tenant) => serve(&server, tenant, validity, request, next).await,
        Err(error) => error.into_response(),
    };
    response.extensions_mut().insert(user);
    response
}

/// Answers a request that has no valid token.
fn challenge(server: &ServerState, headers: &HeaderMap, path: &str, error: Error) -> Response {
    if !server.unauthenticated.try_acquire(Instant::now()) {
        return retry_later(Error::limit("too many requests have come with no valid token"));
    }
    let mut challenge = String::from("Bearer realm=\"fumehood\"");
    if server.auth.oidc.is_some() {
        let resource = if path == "/mcp" { path } else { "" };
        challenge +=
            &format!(", resource_metadata=\"{}{METADATA_PATH}{resource}\"", server.guard.origin(headers));
    }
    if headers.contains_key(header::AUTHORIZATION) {
        challenge += ", error=\"invalid_token\"";
    }
    ([(header::WWW_AUTHENTICATE, challenge)], error_response(StatusCode::UNAUTHORIZED, error)).into_response()
}

/// Runs a request within its user's limits, and cuts it off if the token expires.
async fn serve(
    server: &ServerState,
    tenant: Arc<Tenant>,
    validity: Validity,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, mut content) = request.into_parts();
    let is_within_rate = tenant.rate_limiter.try_acquire(Instant::now());
    let Some(request_permit) = tenant.requests.clone().try_acquire_owned().ok().filter(|_| is_within_rate)
    else {
        body::discard(&mut content).await;
        return retry_later(Error::limit(format!(
            "you may send {} requests a second, and have {MAX_REQUESTS} open at once. Slow down",
            tenant.rate_limiter.per_second
        )));
    };
    let call = server.drain.calls.token();
    let mut body_permit = None;
    let is_upload = parts.method == Method::PUT
        && parts.extensions.get::<MatchedPath>().is_some_and(|route| route.as_str().starts_with("/v1/"));
    if !is_upload {
        (content, body_permit) = match body::read_whole(&parts.headers, content, &tenant.bodies).await {
            Ok((bytes, body_permit)) => (bytes.into(), body_permit),
            Err(response) => return *response,
        };
    }
    let listens = parts.method == Method::GET
        || parts.headers.get("mcp-method").is_some_and(|method| method == "subscriptions/listen");
    parts.extensions.insert(tenant.clone());

    let mut expired = validity.expired().boxed();
    let response = tokio::select! {
        response = next.run(Request::from_parts(parts, content)) => response,
        () = &mut expired => return close_connection(error_response(StatusCode::UNAUTHORIZED, Error::denied("the token ended during this call"))),
    };
    // A response that is streamed no longer holds its request's body.
    drop(body_permit);
    if !(listens && is_event_stream(&response)) {
        return body::bound(response, (request_permit, call, tenant), expired);
    }
    // A drain does not wait for such a stream, since it either has no end or can be resumed.
    let Ok(stream) = tenant.streams.clone().try_acquire_owned() else {
        return retry_later(Error::limit(format!(
            "{MAX_STREAMS} of your event streams are open, which is the most. Close some"
        )));
    };
    let end = futures_util::future::select(expired, server.drain.finished.clone().cancelled_owned().boxed());
    body::bound(
        response,
        (request_permit, stream, server.drain.streams.token(), tenant),
        end.map(drop).boxed(),
    )
}
