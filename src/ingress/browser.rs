//! Keeps a sandbox's pages from a browser that cannot confine them, until the user says otherwise.
//!
//! Only `Connection-Allowlist` stops a page's navigation and its WebRTC. A browser that ignores that header is shown a
//! question in place of the page, so none of the sandbox's code has run in it when the user answers.

use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;

use crate::egress::relay::{self, Body};

/// The first version of Chromium that obeys `Connection-Allowlist`.
const FIRST_CHROMIUM: u32 = 152;
const QUESTION: &str = include_str!("question.html");
/// No other page may frame the question, or the user could be tricked into pressing its button.
const QUESTION_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'";

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns whether a browser that cannot confine a page asks for one. A program that is no browser runs no page.
pub fn would_run_unconfined(headers: &HeaderMap) -> bool {
    let is_browser = text(headers, "user-agent").is_some_and(|agent| agent.starts_with("Mozilla/"));
    let is_navigation = match text(headers, "sec-fetch-mode") {
        Some(mode) => mode == "navigate",
        None => text(headers, "accept").is_some_and(|types| types.contains("text/html")),
    };
    // Other browsers can be set to claim Chromium's user agent, but they do not send this header.
    let version = text(headers, "sec-ch-ua")
        .and_then(|brands| brands.split_once(r#""Chromium";v=""#)?.1.split('"').next()?.parse().ok());
    is_browser && is_navigation && version < Some(FIRST_CHROMIUM)
}

/// Returns whether a navigation comes from the question's button. Until then no other page has the port's origin.
pub fn is_consent<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    let origin = text(headers, "origin").and_then(|origin| origin.strip_prefix("http://"));
    request.method() == Method::POST && origin.is_some() && origin == text(headers, "host")
}

pub fn question() -> Response<Body> {
    let mut response = Response::new(relay::boxed(Full::from(QUESTION)));
    *response.status_mut() = StatusCode::FORBIDDEN;
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8")),
        (header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(QUESTION_POLICY)),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}

/// Sends the browser on to the page that the question stood in for.
pub fn on_to_page<B>(request: &Request<B>) -> Response<Body> {
    let authority = text(request.headers(), "host").unwrap_or_default();
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let location = format!("http://{authority}{path}").try_into();
    let mut response = Response::new(relay::empty());
    *response.status_mut() = StatusCode::SEE_OTHER;
    response.headers_mut().insert(header::LOCATION, location.unwrap_or(HeaderValue::from_static("/")));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_unconfined(headers: &[(&'static str, &'static str)]) -> bool {
        let pairs = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        would_run_unconfined(&pairs.collect())
    }

    #[test]
    fn only_a_recent_chromium_and_programs_that_are_no_browser_get_a_page_unasked() {
        let [browser, navigation] =
            [("user-agent", "Mozilla/5.0 Chrome/156.0"), ("sec-fetch-mode", "navigate")];
        assert!(is_unconfined(&[browser, navigation]));
        assert!(is_unconfined(&[browser, ("accept", "text/html,*/*")]));
        assert!(is_unconfined(&[
            browser,
            navigation,
            ("sec-ch-ua", r#""Chromium";v="151", "Other";v="999""#)
        ]));
        assert!(!is_unconfined(&[
            browser,
            navigation,
            ("sec-ch-ua", r#""Other";v="8", "Chromium";v="152""#)
        ]));
        assert!(!is_unconfined(&[browser, ("sec-fetch-mode", "cors")]));
        assert!(!is_unconfined(&[("user-agent", "curl/8"), ("accept", "text/html")]));
    }
}
