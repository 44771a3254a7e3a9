//! Holds the OAuth tokens of an agent's login on the host. The agent gets placeholders in their place, from the first answer on.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use serde_json::{Map, Value};
use tokio::sync::Mutex;
use tokio::time::timeout;
use url::form_urlencoded;

use crate::api::{Error, LoginAccess, Name, Result, Secret};
use crate::egress::mask::{self, Mask};
use crate::egress::relay::{self, Body};
use crate::util::{atomic_file, blocking};

const PLACEHOLDER: &str = "fumehood_placeholder_login";
/// The most bytes of a request for tokens, and of its answer.
const MAX_BODY: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(30);
/// The fields of a renewal that go to the server as the agent gave them.
const PASSED_ON: [&str; 4] = ["grant_type", "client_id", "client_secret", "scope"];

/// A refresh token works once, so the sandboxes take turns, and each sends the latest.
static TURN: Mutex<()> = Mutex::const_new(());

#[derive(Clone)]
pub struct Tokens {
    agent: Name,
    login: LoginAccess,
}

pub struct TokenRequest {
    tokens: Tokens,
    /// There is none for a new login, whose request goes as it came.
    renewal: Option<Renewal>,
}

struct Renewal {
    fields: BTreeMap<String, String>,
    is_json: bool,
}

/// Waits for the exchange that is under way, whose answer may have the only valid refresh token.
pub async fn finish_exchange() {
    drop(TURN.lock().await);
}

pub fn remove_placeholder(headers: &mut HeaderMap) {
    if headers
        .get(header::AUTHORIZATION)
        .is_some_and(|value| value.as_bytes().ends_with(PLACEHOLDER.as_bytes()))
    {
        headers.remove(header::AUTHORIZATION);
    }
}

impl Tokens {
    pub fn new(agent: Name, login: LoginAccess) -> Self {
        Self { agent, login }
    }

    /// Fails if a sandbox that has a project in it asks for anything but a renewal.
    pub async fn read_request(&self, request: &mut Request<Body>) -> Result<TokenRequest> {
        let body = read_whole(std::mem::replace(request.body_mut(), relay::empty())).await?;
        *request.body_mut() = relay::boxed(Full::new(body.clone()));
        let renewal = Renewal::parse(request.headers(), &body).filter(|_| request.uri().query().is_none());
        if renewal.is_none() && !self.login.is_new {
            return Err(Error::denied(format!(
                "no login is made beside a project's code. To log in again, run `fumehood agent {} --logout`, and then use --login",
                self.agent
            )));
        }
        Ok(TokenRequest { tokens: self.clone(), renewal })
    }

    /// Stores the tokens of an answer, and puts placeholders there. Returns the tokens.
    async fn take_from(&self, answer: &mut Map<String, Value>) -> Result<Vec<Secret>> {
        let LoginAccess { access_file, refresh_file, .. } = &self.login;
        let mut secrets = Vec::new();
        for (field, file) in
            [("refresh_token", Some(refresh_file)), ("access_token", Some(access_file)), ("id_token", None)]
        {
            let Some(Value::String(token)) = answer.get_mut(field) else { continue };
            let placeholder = placeholder_for(token);
            let real = std::mem::replace(token, placeholder);
            secrets.push(Secret::new(&real));
            if let Some(file) = file.cloned() {
                blocking(move || {
                    atomic_file::write(&file, real.as_bytes()).map_err(|error| unavailable(&file, error))
                })
                .await?;
            }
        }
        Ok(secrets)
    }
}

impl Renewal {
    fn parse(headers: &HeaderMap, body: &[u8]) -> Option<Self> {
        let is_json = headers.get(header::CONTENT_TYPE)?.as_bytes().starts_with(b"application/json");
        let mut fields: BTreeMap<String, String> = if is_json {
            let all: Map<String, Value> = serde_json::from_slice(body).ok()?;
            all.into_iter().filter_map(|(name, value)| Some((name, value.as_str()?.into()))).collect()
        } else {
            form_urlencoded::parse(body).into_owned().collect()
        };
        fields.retain(|name, _| PASSED_ON.contains(&&**name));
        (fields.get("grant_type")? == "refresh_token").then_some(Self { fields, is_json })
    }

    fn write(mut self, token: &Secret, request: &mut Request<Body>) {
        self.fields.insert("refresh_token".into(), token.reveal().into());
        let (kind, body) = if self.is_json {
            ("application/json", Value::from_iter(self.fields).to_string())
        } else {
            let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(self.fields).finish();
            ("application/x-www-form-urlencoded", form)
        };
        request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        request.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
        *request.body_mut() = relay::boxed(Full::from(body));
    }
}

impl TokenRequest {
    /// Sends the request with the real refresh token, and returns the answer without any token.
    pub async fn exchange<F: Future<Output = Result<Response<Body>>>>(
        self,
        mut request: Request<Body>,
        send: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<Body>> {
        let _turn = TURN.lock().await;
        let mut secrets = Vec::new();
        if let Some(renewal) = self.renewal {
            let file = &self.tokens.login.refresh_file;
            let token = Secret::new(std::fs::read_to_string(file).map_err(|error| unavailable(file, error))?);
            renewal.write(&token, &mut request);
            secrets.push(token);
        }
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let response = timeout(TIMEOUT, send(request)).await.map_err(|_| too_slow())??;
        let (mut head, mut body) = mask::decompress_for_masking(response)?.into_parts();
        if head.status.is_success() {
            let mut answer = serde_json::from_slice(&read_whole(body).await?).map_err(|_| {
                Error::unavailable("the login's server has not answered with JSON. Try again")
            })?;
            secrets.extend(self.tokens.take_from(&mut answer).await?);
            head.headers.remove(header::CONTENT_LENGTH);
            body = relay::boxed(Full::from(Value::Object(answer).to_string()));
        }
        Ok(Mask::new(&secrets).over(Response::from_parts(head, body)))
    }
}

/// An agent reads its account and the expiry from a JSON Web Token, so such a token loses only its signature.
fn placeholder_for(token: &str) -> String {
    match token.split('.').collect::<Vec<_>>()[..] {
        [header, claims, _] if header.starts_with("eyJ") && claims.starts_with("eyJ") => {
            format!("{header}.{claims}.{PLACEHOLDER}")
        }
        _ => PLACEHOLDER.into(),
    }
}

async fn read_whole(body: Body) -> Result<Bytes> {
    let whole = timeout(TIMEOUT, relay::boxed(Limited::new(body, MAX_BODY)).collect().boxed())
        .await
        .map_err(|_| too_slow())?;
    whole.map(|whole| whole.to_bytes()).map_err(|_| {
        Error::limit(format!("a message about a login's tokens broke off, or is over {} KiB", MAX_BODY >> 10))
    })
}

fn too_slow() -> Error {
    Error::unavailable("the exchange of a login's tokens took too long. Try again")
}

fn unavailable(file: &Path, error: std::io::Error) -> Error {
    Error::unavailable(format!(
        "the login's {} is not to be had on the host: {error}. Log in again",
        file.file_name().unwrap_or_default().display()
    ))
}
