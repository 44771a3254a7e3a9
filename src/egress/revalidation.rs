//! Lets uv work from its cache while its index is not allowed.
//!
//! uv rebuilds an editable project in a copy, and first revalidates its cached pages for the build backend. Any
//! error there fails the build, so the proxy answers "304 Not Modified". The request is still refused and recorded,
//! and nothing is sent.

use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, StatusCode};

use super::admission::Admission;
use super::relay::{self, Body};
use crate::api::{Blocked, Error};
use crate::policy::network::{Attempt, TrafficKind};

/// Each header of a conditional request, and the header of the answer that confirms it.
const VALIDATORS: [(header::HeaderName, header::HeaderName); 2] =
    [(header::IF_NONE_MATCH, header::ETAG), (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED)];

/// Returns whether the attempt is a download of uv's, or a connection for one, that nothing allows or forbids.
pub fn applies(admission: &Admission, attempt: &Attempt, headers: &HeaderMap) -> bool {
    let is_uv = headers.get(header::USER_AGENT).is_some_and(|name| name.as_bytes().starts_with(b"uv/"));
    let is_upload = matches!(&attempt.kind, TrafficKind::Http(request) if !request.is_download());
    is_uv && !is_upload && admission.is_unlisted(attempt)
}

/// Records the request as refused, and returns the response that makes uv use its cached copy.
pub async fn answer_not_modified(
    admission: &Admission,
    attempt: Attempt,
    headers: &HeaderMap,
) -> Response<Body> {
    let connection = Attempt { kind: TrafficKind::Unknown, ..attempt.clone() };
    let objection = Error::denied(format!("{attempt} is not allowed"));
    let recorded = admission.admit_unreported(admission.outbound(attempt, Some(objection))).await;
    // The connection's refusal names no path, so that many pages make one entry.
    let refusal =
        admission.policy().and_then(|policy| policy.check_egress(&admission.reach(), &connection)).err();
    let cause = refusal.or(recorded.err()).map(|refusal| refusal.message).unwrap_or_default();
    let entry = Blocked {
        host: connection.host.to_string(),
        port: connection.port,
        reason: format!(
            "uv was told to use its cache. That needs no action unless it lacked something: {cause}"
        ),
    };

    let mut response = Response::new(relay::empty());
    *response.status_mut() = StatusCode::NOT_MODIFIED;
    let response_headers = response.headers_mut();
    response_headers
        .extend(VALIDATORS.into_iter().filter_map(|(asked, told)| Some((told, headers.get(asked)?.clone()))));
    let is_conditional = !response_headers.is_empty();
    // uv must ask again next time, since the index may be open by then.
    response_headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // uv quotes this in its error if it has no cached copy.
    response_headers
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-blocked-by-fumehood"));

    // Without a validator the request may be for a package that uv does not have.
    if is_conditional {
        admission.blocked.add_revalidated(entry);
    } else {
        admission.blocked.add(entry);
    }
    response
}
