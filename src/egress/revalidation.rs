//! Letting uv work from its cache while its index is closed.
//!
//! uv rebuilds an editable project in a copy, and first revalidates its cached pages for the build backend. Any
//! error there fails the build, so the proxy answers "304 Not Modified". The request is still refused and recorded,
//! and nothing is sent.

use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, StatusCode};

use super::Egress;
use super::clearance::MAX_BLOCKED;
use super::relay::{self, Body};
use crate::api::{Blocked, Error};
use crate::policy::network::{Attempt, Use};
use crate::util::lock;

/// Each header of a conditional request, and the header of the answer that confirms it.
const VALIDATORS: [(header::HeaderName, header::HeaderName); 2] =
    [(header::IF_NONE_MATCH, header::ETAG), (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED)];

impl Egress {
    /// Whether this is a download of uv's, or a connection for one, that nothing allows and nothing forbids.
    pub(super) fn is_left_to_cache(&self, attempt: &Attempt, headers: &HeaderMap) -> bool {
        let is_uv = headers.get(header::USER_AGENT).is_some_and(|name| name.as_bytes().starts_with(b"uv/"));
        let is_upload = matches!(&attempt.kind, Use::Http(request) if !request.is_download());
        is_uv && !is_upload && self.is_unlisted(attempt)
    }

    /// Refuses the request on record, and returns the answer that makes uv use its cached copy.
    pub(super) async fn leave_to_cache(&self, attempt: Attempt, headers: &HeaderMap) -> Response<Body> {
        let connection = Attempt { kind: Use::Unknown, ..attempt.clone() };
        let objection = Error::denied(format!("{attempt} is not allowed"));
        let recorded = self.admit_untold(self.outbound(attempt, Some(objection))).await;
        // The connection's refusal names no path, so that many pages make one entry.
        let refusal = self.policy().and_then(|policy| policy.judge(&self.reach(), &connection)).err();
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
        let own = response.headers_mut();
        own.extend(
            VALIDATORS.into_iter().filter_map(|(asked, told)| Some((told, headers.get(asked)?.clone()))),
        );
        let is_conditional = !own.is_empty();
        // uv must ask again next time, since the index may be open by then.
        own.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // uv quotes this in its error if it has no cached copy.
        own.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-blocked-by-fumehood"));

        // Without a validator the request may be for a package that uv does not have.
        let mut list = lock(if is_conditional { &self.revalidated } else { &self.blocked });
        if list.len() < MAX_BLOCKED && !list.contains(&entry) {
            list.push(entry);
        }
        response
    }

    /// Returns [`Self::take_blocked`] for a command's result. If the command failed, a cached page may have been
    /// too old, so the hosts that were not asked about theirs are added.
    pub fn take_blocked_for(&self, exit_code: Option<i32>) -> Vec<Blocked> {
        let mut blocked = self.take_blocked();
        let Some(exit_code) = exit_code else { return blocked };
        let mut revalidated = std::mem::take(&mut *lock(&self.revalidated));
        revalidated.retain(|entry| exit_code != 0 && !blocked.contains(entry));
        blocked.extend(revalidated.into_iter().take(MAX_BLOCKED.saturating_sub(blocked.len())));
        blocked
    }
}
