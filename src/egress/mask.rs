//! Overwrites the secrets that a server sends back with stars of the same length, as the bytes stream past.

use std::io;
use std::sync::Arc;

use async_compression::tokio::bufread::GzipDecoder;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Response;
use http::header::{self, HeaderMap, HeaderValue};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Bytes, Frame};
use tokio_util::io::{ReaderStream, StreamReader};

use super::relay::{self, Body, BoxError};
use crate::api::{Error, Result, Secret};
use crate::policy::secret_text::{SHORTEST_ENCODED, encodings};
use crate::wire::Transport;

/// Bytes that may begin a secret wait for the next bytes, except for this many. Otherwise a message that happens to
/// end in a secret's first letter would wait for the message after it.
const NEVER_HELD: usize = 3;

#[derive(Clone, Default)]
pub struct Mask {
    forms: Arc<[Vec<u8>]>,
    /// The end of the stream so far, from where a secret may have begun. `plain` is as it came, and `shown` is
    /// masked.
    plain: Vec<u8>,
    shown: Vec<u8>,
    /// How many bytes of `shown` have been passed on.
    passed: usize,
}

impl Mask {
    pub fn new(secrets: &[Secret]) -> Self {
        let mut forms: Vec<_> = secrets
            .iter()
            .flat_map(|secret| parts(secret.reveal()))
            .flat_map(|part| Vec::from_iter(forms(&part)))
            .map(String::into_bytes)
            .collect();
        forms.sort();
        forms.dedup();
        Self { forms: forms.into(), ..Self::default() }
    }

    pub fn finds_any(&self, bytes: &[u8]) -> bool {
        self.forms.iter().any(|form| memchr::memmem::find(bytes, form).is_some())
    }

    /// Takes more bytes, and returns those that can be passed on now.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.plain.extend(bytes);
        self.shown.extend(bytes);
        for form in self.forms.iter() {
            for at in memchr::memmem::find_iter(&self.plain, form) {
                self.shown[at..][..form.len()].fill(b'*');
            }
        }
        let open =
            |form: &Vec<u8>| (1..form.len()).rev().find(|&length| self.plain.ends_with(&form[..length]));
        let open = self.forms.iter().filter_map(open).max().unwrap_or(0);
        let start = self.plain.len() - open;
        let end = self.passed.max(start + open.min(NEVER_HELD));
        let ready = self.shown[self.passed..end].to_vec();
        self.plain.drain(..start);
        self.shown.drain(..start);
        self.passed = end - start;
        ready
    }

    /// Returns the bytes that were still waiting when the stream ended.
    fn finish(&mut self) -> Vec<u8> {
        self.plain.clear();
        std::mem::take(&mut self.shown).split_off(std::mem::take(&mut self.passed))
    }

    fn headers(&mut self, headers: &mut HeaderMap) {
        let holds_secret = |name: &&header::HeaderName| {
            self.forms
                .iter()
                .any(|form| memchr::memmem::find(name.as_ref(), &form.to_ascii_lowercase()).is_some())
        };
        let leaking: Vec<_> = headers.keys().filter(holds_secret).cloned().collect();
        for name in leaking {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            let masked = [self.push(value.as_bytes()), self.finish()].concat();
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// Masks a response's headers, body and trailers.
    pub fn over(mut self, response: Response<Body>) -> Response<Body> {
        let (mut head, body) = response.into_parts();
        // The extensions hold the server's own status text.
        head.extensions.clear();
        self.headers(&mut head.headers);
        if body.is_end_stream() {
            return Response::from_parts(head, body);
        }
        let frames = BodyStream::new(body)
            .map(Some)
            .chain(stream::iter([None]))
            .flat_map(move |frame| stream::iter(self.frames(frame)));
        Response::from_parts(head, relay::boxed(StreamBody::new(frames)))
    }

    /// Masks one frame. `None` stands for the end of the body.
    fn frames(
        &mut self,
        frame: Option<std::result::Result<Frame<Bytes>, BoxError>>,
    ) -> Vec<std::result::Result<Frame<Bytes>, BoxError>> {
        let (data, mut trailers) = match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Err(error)) => return vec![Err(error)],
            Some(Ok(Ok(data))) => (self.push(&data), None),
            Some(Ok(Err(other))) => (self.finish(), other.into_trailers().ok()),
            None => (self.finish(), None),
        };
        if let Some(trailers) = &mut trailers {
            self.headers(trailers);
        }
        let data = (!data.is_empty()).then(|| Frame::data(data.into()));
        data.into_iter().chain(trailers.map(Frame::trailers)).map(Ok).collect()
    }
}

/// Puts the response of a host that has a credential into a form that a mask can search, and drops its cookies.
pub fn decompress_for_masking(mut response: Response<Body>) -> Result<Response<Body>> {
    let is_empty = response.body().is_end_stream();
    let headers = response.headers_mut();
    headers.remove(header::SET_COOKIE);
    headers.remove(header::ACCEPT_RANGES);
    let encodings =
        headers.get_all(header::CONTENT_ENCODING).iter().map(|name| name.as_bytes().to_ascii_lowercase());
    match &encodings.filter(|name| name != b"identity" && !is_empty).collect::<Vec<_>>()[..] {
        [] => Ok(response),
        [name] if name == b"gzip" || name == b"x-gzip" => {
            headers.remove(header::CONTENT_ENCODING);
            headers.remove(header::CONTENT_LENGTH);
            Ok(response.map(gunzipped))
        }
        _ => Err(Error::unavailable(
            "the server compressed its answer unasked, in a way that cannot be checked for secrets",
        )),
    }
}

/// Wraps a server's connection so that what the server sends is masked.
pub fn stream(mask: Option<Mask>, server: impl Transport) -> Box<dyn Transport> {
    let Some(mut mask) = mask else { return Box::new(server) };
    let (reader, writer) = tokio::io::split(server);
    let masked =
        ReaderStream::new(reader).map(Some).chain(stream::iter([None])).map(move |bytes| match bytes {
            Some(bytes) => bytes.map(|bytes| Bytes::from(mask.push(&bytes))),
            None => Ok(mask.finish().into()),
        });
    Box::new(tokio::io::join(StreamReader::new(masked), writer))
}

fn gunzipped(body: Body) -> Body {
    let mut decoder = GzipDecoder::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    decoder.multiple_members(true);
    relay::boxed(StreamBody::new(ReaderStream::with_capacity(decoder, 32 << 10).map_ok(Frame::data)))
}

/// Returns a secret, and if it is a Basic login, whichever of its two halves could be a token.
fn parts(secret: &str) -> Vec<String> {
    let pair =
        BASE64_STANDARD.decode(secret).ok().and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
    let (user, password) = pair.split_once(':').unwrap_or_default();
    let halves = [(user, 2 * SHORTEST_ENCODED), (password, SHORTEST_ENCODED)]
        .into_iter()
        .filter(|(half, least)| half.len() >= *least);
    halves.map(|(half, _)| half).chain([secret]).map(Into::into).collect()
}

/// Returns a secret in each encoding, and its runs of plain characters. Encoders differ on what they escape, but
/// none touches those runs.
fn forms(secret: &str) -> impl Iterator<Item = String> {
    let plain_runs =
        secret.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).map(String::from);
    let all = encodings(secret).into_iter().chain(plain_runs);
    all.filter(|form| form.len() >= SHORTEST_ENCODED).chain([secret.into()])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "abab/c+def-secret";

    fn masked(text: &str, size: usize) -> String {
        let mut mask = Mask::new(&[Secret::new(SECRET)]);
        let mut shown: Vec<u8> = text.as_bytes().chunks(size).flat_map(|chunk| mask.push(chunk)).collect();
        shown.extend(mask.finish());
        String::from_utf8(shown).unwrap()
    }

    #[test]
    fn a_message_that_ends_as_the_secret_begins_does_not_wait() {
        assert_eq!(Mask::new(&[Secret::new(SECRET)]).push(b"the cab"), b"the cab");
    }

    #[test]
    fn encoded_forms_are_masked_too() {
        let basic = ["u", "us", "use"].map(|user| BASE64_STANDARD.encode(format!("{user}:{SECRET}!")));
        for text in basic.iter().map(String::as_str).chain(["abab%2Fc%2Bdef-secret", r"abab\/c+def-secret"]) {
            assert!(masked(text, 100).matches('*').count() >= SECRET.len(), "{text}");
        }
    }

    #[test]
    fn no_escaping_and_no_basic_login_shows_the_body_of_a_secret() {
        for text in ["abab/c%2Bdef-secret", r"abab/c\u002Bdef-secret"] {
            assert!(masked(text, 100).ends_with("B**********"), "{text}");
        }
        let mut mask = Mask::new(&[Secret::new(BASE64_STANDARD.encode("me:password"))]);
        assert_eq!(mask.push(b"bad login me:password."), b"bad login me:********.");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_cut_shows_more_than_the_first_letters_or_harms_the_rest(parts in prop::collection::vec("(ab|a|abab/c|x){0,4}", 1..4), size in 1..30usize) {
            let shown = masked(&parts.join(SECRET), size);
            let expected = parts.join(&format!("???{}", "*".repeat(SECRET.len() - 3)));
            prop_assert_eq!(shown.len(), expected.len());
            prop_assert!(shown.chars().zip(expected.chars()).all(|(shown, expected)| expected == '?' || shown == expected), "{}", shown);
        }
    }
}
