//! What every request for more than a public page must pass: its token, its user's share, and its size.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use http::{HeaderMap, Method, StatusCode, header};

use super::auth::Term;
use super::guard::only;
use super::observe::User;
use super::reply::{closing, come_back, is_event_stream, refusal};
use super::tenants::{MAX_REQUESTS, MAX_STREAMS, Tenant};
use super::{METADATA, Site, body};
use crate::api::{Code, Error};

pub async fn admit(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    if site.drain.has_begun() {
        return closing(come_back(Error::unavailable("the server is shutting down. Try again")));
    }
    let given = only(request.headers(), &header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let token = given
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token.trim());
    let (identity, term) = match site.auth.identify(token).await {
        Ok(known) => known,
        Err(error) if error.code == Code::Denied => {
            return closing(challenge(&site, request.headers(), request.uri().path(), error));
        }
        Err(error) => return error.into_response(),
    };
    let user = User(identity.name());
    let mut response = match site.tenants.get(identity) {
        Ok(tenant) => serve(&site, tenant, term, request, next).await,
        Err(error) => error.into_response(),
    };
    response.extensions_mut().insert(user);
    response
}

fn challenge(site: &Site, headers: &HeaderMap, path: &str, error: Error) -> Response {
    if !site.strangers.admits(Instant::now()) {
        return come_back(Error::limit("too many requests have come with no valid token"));
    }
    let mut challenge = String::from("Bearer realm=\"fumehood\"");
    if site.auth.oidc.is_some() {
        let resource = if path == "/mcp" { path } else { "" };
        challenge += &format!(", resource_metadata=\"{}{METADATA}{resource}\"", site.guard.origin(headers));
    }
    if headers.contains_key(header::AUTHORIZATION) {
        challenge += ", error=\"invalid_token\"";
    }
    ([(header::WWW_AUTHENTICATE, challenge)], refusal(StatusCode::UNAUTHORIZED, error)).into_response()
}

async fn serve(site: &Site, tenant: Arc<Tenant>, term: Term, request: Request, next: Next) -> Response {
    let (mut parts, mut content) = request.into_parts();
    let is_in_pace = tenant.pace.admits(Instant::now());
    let Some(place) = tenant.requests.clone().try_acquire_owned().ok().filter(|_| is_in_pace) else {
        body::discard(&mut content).await;
        return come_back(Error::limit(format!(
            "you may send {} requests a second, and have {MAX_REQUESTS} open at once. Slow down",
            tenant.pace.per_second
        )));
    };
    let (call, mut share) = (site.drain.calls.token(), None);
    let is_upload = parts.method == Method::PUT
        && parts.extensions.get::<MatchedPath>().is_some_and(|route| route.as_str().starts_with("/v1/"));
    if !is_upload {
        (content, share) = match body::gather(&parts.headers, content, &tenant.bodies).await {
            Ok((bytes, share)) => (bytes.into(), share),
            Err(refusal) => return *refusal,
        };
    }
    let listens = parts.method == Method::GET
        || parts.headers.get("mcp-method").is_some_and(|method| method == "subscriptions/listen");
    parts.extensions.insert(tenant.clone());

    let mut over = term.over().boxed();
    let response = tokio::select! {
        response = next.run(Request::from_parts(parts, content)) => response,
        () = &mut over => return closing(refusal(StatusCode::UNAUTHORIZED, Error::denied("the token ended during this call"))),
    };
    // An answer that is streamed has let go of its request.
    drop(share);
    if !(listens && is_event_stream(&response)) {
        return body::bound(response, (place, call, tenant), over);
    }
    // A drain waits for no such stream, since it has no end, or can be taken up again.
    let Ok(stream) = tenant.streams.clone().try_acquire_owned() else {
        return come_back(Error::limit(format!(
            "{MAX_STREAMS} of your event streams are open, which is the most. Close some"
        )));
    };
    let end = futures_util::future::select(over, site.drain.finished.clone().cancelled_owned().boxed());
    body::bound(response, (place, stream, site.drain.streams.token(), tenant), end.map(drop).boxed())
}
