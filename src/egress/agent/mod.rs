//! What the proxy does for an agent that runs inside: it checks the requests to the agent's model, and holds the tokens of its login.

mod fetches;
mod models;
mod tokens;

use std::io::Read;

use http::Request;
use http::header::{self, HeaderMap};

pub use self::models::check_models;
use self::tokens::{TokenRequest, Tokens};
use super::inspect::SpooledBody;
use super::relay::Body;
use crate::api::{AgentAccess, Destination, Error, Result};
use crate::policy::{HttpScope, Words, network};
use crate::util::blocking;

/// The most bytes of a request to a model, compressed or not.
const MAX_REQUEST: usize = 64 << 20;

#[derive(Default)]
pub struct AgentRoutes {
    checked: Vec<Route>,
    login: Option<(Route, Tokens)>,
}

struct Route(String, HttpScope);

impl Route {
    fn new((host, path): &(String, String)) -> Result<Self> {
        let scope = HttpScope::new(None, Some(Words::One(path.clone()))).map_err(Error::invalid)?;
        Ok(Self(host.clone(), scope))
    }

    fn may_have(&self, to: &Destination, request: &network::Request) -> bool {
        self.0 == to.to_string() && self.1.possibly_matches(request)
    }
}

impl AgentRoutes {
    pub fn new(agent: Option<&AgentAccess>) -> Result<Self> {
        let Some(AgentAccess { name, checked_routes, login, .. }) = agent else { return Ok(Self::default()) };
        let login = login.as_ref().map(|login| {
            Route::new(&login.token_route).map(|route| (route, Tokens::new(name.clone(), login.clone())))
        });
        Ok(Self {
            checked: checked_routes.iter().map(Route::new).collect::<Result<_>>()?,
            login: login.transpose()?,
        })
    }

    /// Returns whether the request sends something to a model, and so must pass [`check_request`].
    pub fn is_checked(&self, to: &Destination, request: &network::Request) -> bool {
        request.sends_data && self.checked.iter().any(|route| route.may_have(to, request))
    }

    pub async fn finish_login_exchange(&self) {
        if self.login.is_some() {
            tokens::finish_exchange().await;
        }
    }

    /// Takes the login's placeholder out of a request, so that the real token can be added as any credential is. Returns the request
    /// for tokens, if it is one.
    pub async fn prepare_login(
        &self,
        to: &Destination,
        seen: &network::Request,
        request: &mut Request<Body>,
    ) -> Result<Option<TokenRequest>> {
        let Some((route, tokens)) = &self.login else { return Ok(None) };
        tokens::remove_placeholder(request.headers_mut());
        if route.may_have(to, seen) { tokens.read_request(request).await.map(Some) } else { Ok(None) }
    }
}

/// Fails unless the body is JSON that has the provider fetch nothing. Returns the body either way, unless it is lost.
pub async fn check_request(headers: &HeaderMap, mut body: SpooledBody) -> Result<(Body, Result<()>)> {
    body.fill(MAX_REQUEST + 1).await?;
    let all = |name| {
        Vec::from_iter(headers.get_all(name).iter().map(|value| value.as_bytes().to_ascii_lowercase()))
    };
    let is_json = matches!(&all(header::CONTENT_TYPE)[..], [kind] if kind.starts_with(b"application/json"));
    let encoding = all(header::CONTENT_ENCODING).concat();
    blocking(move || {
        let verdict = match (body.is_whole(), body.size, is_json) {
            (true, 0, _) => Ok(()),
            (true, _, true) => decode(&mut body, &encoding).and_then(|json| fetches::check(&json)),
            (true, _, false) => Err(Error::denied("a request to the model must be application/json")),
            (false, ..) => Err(too_large()),
        };
        Ok((body.into_body()?, verdict))
    })
    .await
}

fn decode(body: &mut SpooledBody, encoding: &[u8]) -> Result<Vec<u8>> {
    let unreadable = |error| Error::denied(format!("a request to the model cannot be read: {error}"));
    let sent = body.reader()?;
    let plain: Box<dyn Read> = match encoding {
        b"" | b"identity" => Box::new(sent),
        b"gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(sent)),
        b"zstd" => Box::new(zstd::Decoder::with_buffer(sent).map_err(unreadable)?),
        _ => return Err(Error::denied("a request to the model may be compressed only with gzip or zstd")),
    };
    let mut json = Vec::new();
    plain.take(MAX_REQUEST as u64 + 1).read_to_end(&mut json).map_err(unreadable)?;
    if json.len() > MAX_REQUEST { Err(too_large()) } else { Ok(json) }
}

fn too_large() -> Error {
    Error::limit(format!(
        "a request to the model must come without a pause, and hold at most {} MiB. Shorten the conversation",
        MAX_REQUEST >> 20
    ))
}
