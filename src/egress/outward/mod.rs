//! What a request would do outside, in the terms in which the user is asked about it.
//!
//! Only the sandbox is read from here: nothing has left yet. What may be a push or an upload, and cannot be
//! read, is refused or asked about. It never passes as something else.

pub mod ancestry;
mod form;
pub mod git;
mod held;
pub mod pack;
mod packages;

use std::io;

use percent_encoding::percent_decode_str;
use sha2::{Digest as _, Sha256};

pub use self::form::Form;
use self::form::PUSH_SUFFIX;
use self::held::unkept;
pub use self::held::{Held, MAX_HELD};
use self::packages::Package;
use super::exchange::Target;
use crate::api::{self, Digest, Ecosystem, Effect, Error, Payload, Place, Result};
use crate::policy::network::Request;
use crate::util::blocking;

/// How much of a body the user is shown.
const SHOWN: usize = 1000;
const MAX_QUERY: usize = 1 << 20;

/// A request that policy does not refuse.
pub struct Scene<'a> {
    pub target: &'a Target,
    pub request: &'a Request,
    /// The names of those that the proxy would add.
    pub credentials: &'a [String],
    /// One of them is not meant for writes that the user has not seen.
    pub is_as_user: bool,
    /// A rule asks about it.
    pub is_doubted: bool,
    /// Whether an answer stands for all such, so that the body need not be read.
    pub is_granted: &'a (dyn Fn(&Effect) -> bool + Sync),
}

pub enum Finding {
    /// Git's, which the proxy answers itself.
    Probe,
    /// It needs approval, and what it would remove is yet to be found.
    Push(HeldPush),
    /// An image's manifest, which needs approval and may replace what its tag stands for.
    Tag { upload: Effect, manifest: Option<Payload> },
    /// It needs approval, whatever the rules say.
    Outward { effect: Effect, is_last: bool },
    /// With what to show if a rule asks.
    Ordinary { effect: Option<Effect>, is_query: bool },
}

pub struct HeldPush {
    pub url: Place,
    /// The repository's path, as the request spells it.
    pub path: String,
    pub push: git::Push,
    /// The start of the request's body.
    pub bytes: Vec<u8>,
}

impl Scene<'_> {
    /// Reads as much of the body as it takes to tell. `held` is `None` only while a thread is reading it.
    pub async fn examine(&self, form: &Form, held: &mut Option<Held>) -> Result<Finding> {
        let (outward, body) = (|effect| Finding::Outward { effect, is_last: true }, present(held)?);
        let (mut is_query, mut is_unread) = (false, false);
        match form {
            Form::Push => return self.push(held).await,
            Form::Oci { repository, is_tag } => {
                let (url, package) = (self.place("/v2/")?, repository.clone());
                let effect = Effect::Upload {
                    url,
                    ecosystem: Ecosystem::Oci,
                    package,
                    version: None,
                    files: Vec::new(),
                    body: None,
                };
                self.place(self.request.path())?;
                if !is_tag {
                    return Ok(Finding::Outward { effect, is_last: false });
                }
                body.fill(MAX_HELD).await?;
                return Ok(Finding::Tag { upload: effect, manifest: payload(held).await? });
            }
            Form::Fetch | Form::LargeFiles => {
                body.fill(MAX_QUERY).await?;
                let test = if *form == Form::Fetch { git::is_fetch } else { git::is_large_file_fetch };
                is_query = test(&body.beginning(MAX_QUERY)?);
            }
            Form::Put if !may_be_json(body).await? => {}
            Form::Put | Form::Cargo | Form::Multipart { .. } => {
                body.fill(MAX_HELD).await?;
                is_unread = !body.is_whole() || *form == Form::Cargo;
                match package(form, held).await? {
                    Some(_) if self.request.target.contains('?') => is_unread = true,
                    Some((ecosystem, package)) => {
                        return self.upload(ecosystem, package, held).await.map(outward);
                    }
                    None => {}
                }
            }
            Form::Inquiry => {
                body.fill(MAX_QUERY).await?;
                is_query = body.is_whole();
            }
            Form::Other => {}
        }
        let is_write = Request { is_query, ..self.request.clone() }.is_write();
        if is_unread || is_write && self.is_as_user {
            return self.plain_request(held).await.map(outward);
        }
        let effect = if self.is_doubted { Some(self.plain_request(held).await?) } else { None };
        Ok(Finding::Ordinary { effect, is_query })
    }

    async fn push(&self, held: &mut Option<Held>) -> Result<Finding> {
        present(held)?.fill(pack::MAX_SEARCHED).await?;
        let bytes = study(held, |body| body.beginning(pack::MAX_SEARCHED)).await?;
        let Request { methods, target, .. } = self.request;
        if present(held)?.is_whole() && bytes == git::PROBE {
            return Ok(Finding::Probe);
        }
        let repository =
            target.strip_suffix(PUSH_SUFFIX).filter(|path| methods == &["POST"] && !path.contains('?'));
        let commands = &bytes[..bytes.len().min(git::MAX_COMMANDS)];
        let (repository, push) = repository.zip(git::push(commands)).ok_or_else(|| {
            Error::denied(format!(
                "a push to {} cannot be shown to the user: it is not in git's own form, or names over {} KiB of refs. Push with git, and fewer at once",
                self.target.to,
                git::MAX_COMMANDS >> 10
            ))
        })?;
        let url = self.place(if repository.is_empty() { "/" } else { repository })?;
        Ok(Finding::Push(HeldPush { url, path: repository.into(), push, bytes }))
    }

    async fn upload(&self, ecosystem: Ecosystem, found: Package, held: &mut Option<Held>) -> Result<Effect> {
        let path = self.request.path();
        let (base, package) = match found.name {
            Some(name) => (path, name),
            None => {
                let start = path.rfind("/@").or(path.trim_end_matches('/').rfind('/')).unwrap_or(0) + 1;
                (&path[..start], percent_decode_str(&path[start..]).decode_utf8_lossy().into())
            }
        };
        let mut body = payload(held).await?;
        if let Some(Payload::Whole { digest, beginning, .. }) = &mut body {
            (*digest, *beginning) = (found.digest.unwrap_or(digest.clone()), None);
        }
        let version = Some(found.versions.join(", ")).filter(|versions| !versions.is_empty());
        self.place(path)?;
        Ok(Effect::Upload { url: self.place(base)?, ecosystem, package, version, files: found.files, body })
    }

    async fn plain_request(&self, held: &mut Option<Held>) -> Result<Effect> {
        let Request { methods, target, sends, .. } = self.request;
        let (url, query) =
            (self.place(self.request.path())?, target.split_once('?').map(|(_, query)| query.to_owned()));
        let with = |body| Effect::Request {
            method: methods.join("/"),
            url: url.clone(),
            query: query.clone(),
            credentials: self.credentials.to_vec(),
            body,
        };
        let unread = sends.then_some(Payload::Stream);
        if (self.is_granted)(&with(None)) {
            return Ok(with(unread));
        }
        present(held)?.fill(MAX_HELD).await?;
        // A WebSocket sends, and has no body.
        Ok(with(payload(held).await?.or(unread.filter(|_| methods[0] == "GET"))))
    }

    /// The user is never shown a URL that a server could read as another.
    fn place(&self, path: &str) -> Result<Place> {
        let place: Option<Place> = self.target.uri(path)?.to_string().parse().ok();
        let is_same = |place: &Place| {
            let parsed = url::Url::parse(place);
            parsed.is_ok_and(|url| percent_decode_str(url.path()).eq(percent_decode_str(path)))
        };
        place.filter(|place| self.request.readings().is_some() && is_same(place)).ok_or_else(|| {
            Error::denied(format!(
                "a request to {} needs approval, and its path could lead anywhere. Send it without `..`, `\\` or double encoding",
                self.target.to
            ))
        })
    }
}

fn present(held: &mut Option<Held>) -> Result<&mut Held> {
    held.as_mut().ok_or_else(|| Error::internal("a request's body was lost"))
}

/// Any other body is passed on as it comes.
async fn may_be_json(body: &mut Held) -> Result<bool> {
    body.fill(1).await?;
    Ok(body
        .beginning(SHOWN)?
        .trim_ascii_start()
        .first()
        .map_or(body.size > 0 || !body.is_whole(), |first| *first == b'{'))
}

/// Does work on a whole body, off the threads that serve calls.
async fn study<T: Send + 'static>(
    held: &mut Option<Held>,
    work: impl FnOnce(&mut Held) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut taken = held.take();
    let (found, returned) = blocking(move || Ok((present(&mut taken).and_then(work), taken))).await?;
    *held = returned;
    found
}

async fn package(form: &Form, held: &mut Option<Held>) -> Result<Option<(Ecosystem, Package)>> {
    let (ecosystem, boundary) = match form {
        Form::Multipart { boundary } => (Ecosystem::Pypi, boundary.clone()),
        Form::Cargo => (Ecosystem::Cargo, String::new()),
        _ => (Ecosystem::Npm, String::new()),
    };
    let read = move |body: &mut Held| match ecosystem {
        Ecosystem::Pypi => packages::pypi(body.reader()?, &boundary).map_err(unkept),
        Ecosystem::Cargo => Ok(packages::cargo(body.reader()?)),
        _ => packages::npm(body.plain()?)
            .map_err(|error| Error::invalid(format!("the request's body cannot be read: {error}"))),
    };
    Ok(study(held, read).await?.map(|package| (ecosystem, package)))
}

/// `None` if there is no body.
async fn payload(held: &mut Option<Held>) -> Result<Option<Payload>> {
    study(held, |body| {
        if !body.is_whole() || body.size == 0 {
            return Ok((!body.is_whole()).then_some(Payload::Stream));
        }
        let mut hash = Hashing(Sha256::new());
        let size = io::copy(&mut body.reader()?, &mut hash).map_err(unkept)?;
        let mut beginning = body.beginning(SHOWN + 1)?;
        let is_cut = beginning.len() > SHOWN;
        beginning.truncate(beginning.len() - api::unfinished(&beginning));
        let (digest, beginning) =
            (Digest::from_sha256(hash.0.finalize().into()), String::from_utf8(beginning).ok());
        Ok(Some(Payload::Whole { size, digest, beginning, is_cut }))
    })
    .await
}

struct Hashing(Sha256);

impl io::Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
