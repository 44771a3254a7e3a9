//! Finds what a request would do outside, in the terms in which the user is asked about it.
//!
//! This module reads only from the sandbox: nothing has left yet. A request that may be a push or an upload, and
//! cannot be read, is refused or needs approval. It never passes as something else.

pub mod ancestry;
pub mod git;
mod kind;
pub mod pack;
mod packages;
mod spool;

use std::io;

use percent_encoding::percent_decode_str;
use sha2::{Digest as _, Sha256};

use self::kind::PUSH_SUFFIX;
pub use self::kind::RequestKind;
use self::packages::Package;
use self::spool::spool_error;
pub use self::spool::{MAX_SPOOLED, SpooledBody};
use super::target::Target;
use crate::api::{self, Digest, Ecosystem, Effect, Error, Payload, Place, Result};
use crate::policy::network::Request;
use crate::util::blocking;

/// How much of a body the user is shown.
const MAX_SHOWN: usize = 1000;
const MAX_QUERY: usize = 1 << 20;

/// Inspects a request that policy does not refuse.
pub struct Inspector<'a> {
    pub target: &'a Target,
    pub request: &'a Request,
    /// The names of the credentials that the proxy would add.
    pub credentials: &'a [String],
    /// Whether one of those credentials is not meant for writes that the user has not seen.
    pub asks_before_writes: bool,
    /// Whether a rule asks for approval of the request.
    pub rule_asks: bool,
    /// Returns whether a standing approval covers the effect, so that the body need not be read.
    pub is_granted: &'a (dyn Fn(&Effect) -> bool + Sync),
}

pub enum Inspection {
    /// The request is git's probe, which the proxy answers itself.
    Probe,
    /// The request is a push. It needs approval, and what it would remove is yet to be found.
    Push(SpooledPush),
    /// The request is an image's manifest, which needs approval and may replace what its tag stands for.
    Tag { upload: Effect, manifest: Option<Payload> },
    /// The request needs approval, whatever the rules say.
    NeedsApproval { effect: Effect, is_last: bool },
    /// The request is none of the above. `effect` is what the user is shown if a rule asks.
    Ordinary { effect: Option<Effect>, is_query: bool },
}

pub struct SpooledPush {
    pub url: Place,
    /// The repository's path, as the request spells it.
    pub path: String,
    pub push: git::Push,
    /// The start of the request's body.
    pub bytes: Vec<u8>,
}

impl Inspector<'_> {
    /// Reads as much of the body as it takes to tell what the request does. `spooled` is `None` only while a thread
    /// is reading the body.
    pub async fn inspect(&self, kind: &RequestKind, spooled: &mut Option<SpooledBody>) -> Result<Inspection> {
        let needs_approval = |effect| Inspection::NeedsApproval { effect, is_last: true };
        let body = present(spooled)?;
        let mut is_query = false;
        let mut is_unread = false;
        match kind {
            RequestKind::Push => return self.push(spooled).await,
            RequestKind::Oci { repository, is_tag } => {
                let url = self.shown_url("/v2/")?;
                let package = repository.clone();
                let effect = Effect::Upload {
                    url,
                    ecosystem: Ecosystem::Oci,
                    package,
                    version: None,
                    files: Vec::new(),
                    body: None,
                };
                self.shown_url(self.request.path())?;
                if !is_tag {
                    return Ok(Inspection::NeedsApproval { effect, is_last: false });
                }
                body.fill(MAX_SPOOLED).await?;
                return Ok(Inspection::Tag { upload: effect, manifest: payload(spooled).await? });
            }
            RequestKind::Fetch | RequestKind::LfsBatch => {
                body.fill(MAX_QUERY).await?;
                let test = if *kind == RequestKind::Fetch { git::is_fetch } else { git::is_lfs_download };
                is_query = test(&body.beginning(MAX_QUERY)?);
            }
            RequestKind::Put if !may_be_json(body).await? => {}
            RequestKind::Put | RequestKind::Cargo | RequestKind::Multipart { .. } => {
                body.fill(MAX_SPOOLED).await?;
                is_unread = !body.is_whole() || *kind == RequestKind::Cargo;
                match package(kind, spooled).await? {
                    Some(_) if self.request.target.contains('?') => is_unread = true,
                    Some((ecosystem, package)) => {
                        return self.upload(ecosystem, package, spooled).await.map(needs_approval);
                    }
                    None => {}
                }
            }
            RequestKind::MetadataQuery => {
                body.fill(MAX_QUERY).await?;
                is_query = body.is_whole();
            }
            RequestKind::Other => {}
        }
        let is_write = Request { is_query, ..self.request.clone() }.is_write();
        if is_unread || is_write && self.asks_before_writes {
            return self.plain_request(spooled).await.map(needs_approval);
        }
        let effect = if self.rule_asks { Some(self.plain_request(spooled).await?) } else { None };
        Ok(Inspection::Ordinary { effect, is_query })
    }

    async fn push(&self, spooled: &mut Option<SpooledBody>) -> Result<Inspection> {
        present(spooled)?.fill(pack::MAX_SEARCHED).await?;
        let bytes = read_blocking(spooled, |body| body.beginning(pack::MAX_SEARCHED)).await?;
        let Request { methods, target, .. } = self.request;
        if present(spooled)?.is_whole() && bytes == git::PROBE {
            return Ok(Inspection::Probe);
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
        let url = self.shown_url(if repository.is_empty() { "/" } else { repository })?;
        Ok(Inspection::Push(SpooledPush { url, path: repository.into(), push, bytes }))
    }

    async fn upload(
        &self,
        ecosystem: Ecosystem,
        found: Package,
        spooled: &mut Option<SpooledBody>,
    ) -> Result<Effect> {
        let path = self.request.path();
        let (base, package) = match found.name {
            Some(name) => (path, name),
            None => {
                let start = path.rfind("/@").or(path.trim_end_matches('/').rfind('/')).unwrap_or(0) + 1;
                (&path[..start], percent_decode_str(&path[start..]).decode_utf8_lossy().into())
            }
        };
        let mut body = payload(spooled).await?;
        if let Some(Payload::Whole { digest, beginning, .. }) = &mut body {
            (*digest, *beginning) = (found.digest.unwrap_or(digest.clone()), None);
        }
        let version = Some(found.versions.join(", ")).filter(|versions| !versions.is_empty());
        self.shown_url(path)?;
        Ok(Effect::Upload {
            url: self.shown_url(base)?,
            ecosystem,
            package,
            version,
            files: found.files,
            body,
        })
    }

    async fn plain_request(&self, spooled: &mut Option<SpooledBody>) -> Result<Effect> {
        let Request { methods, target, sends_data: sends, .. } = self.request;
        let url = self.shown_url(self.request.path())?;
        let query = target.split_once('?').map(|(_, query)| query.to_owned());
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
        present(spooled)?.fill(MAX_SPOOLED).await?;
        // A WebSocket sends, and has no body.
        Ok(with(payload(spooled).await?.or(unread.filter(|_| methods[0] == "GET"))))
    }

    /// Returns the URL to show for a path. The user is never shown a URL that a server could read as another.
    fn shown_url(&self, path: &str) -> Result<Place> {
        let shown_url: Option<Place> = self.target.uri(path)?.to_string().parse().ok();
        let is_same = |shown_url: &Place| {
            let parsed = url::Url::parse(shown_url);
            parsed.is_ok_and(|url| percent_decode_str(url.path()).eq(percent_decode_str(path)))
        };
        shown_url.filter(|shown_url| self.request.path_interpretations().is_some() && is_same(shown_url)).ok_or_else(|| {
            Error::denied(format!(
                "a request to {} needs approval, and its path could lead anywhere. Send it without `..`, `\\` or double encoding",
                self.target.to
            ))
        })
    }
}

fn present(spooled: &mut Option<SpooledBody>) -> Result<&mut SpooledBody> {
    spooled.as_mut().ok_or_else(|| Error::internal("a request's body was lost"))
}

/// Returns whether the body may be a JSON object. Any other body is passed on as it comes.
async fn may_be_json(body: &mut SpooledBody) -> Result<bool> {
    body.fill(1).await?;
    Ok(body
        .beginning(MAX_SHOWN)?
        .trim_ascii_start()
        .first()
        .map_or(body.size > 0 || !body.is_whole(), |first| *first == b'{'))
}

/// Does work on a whole body, off the threads that serve calls.
async fn read_blocking<T: Send + 'static>(
    spooled: &mut Option<SpooledBody>,
    work: impl FnOnce(&mut SpooledBody) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut taken = spooled.take();
    let (found, returned) = blocking(move || Ok((present(&mut taken).and_then(work), taken))).await?;
    *spooled = returned;
    found
}

async fn package(
    kind: &RequestKind,
    spooled: &mut Option<SpooledBody>,
) -> Result<Option<(Ecosystem, Package)>> {
    let (ecosystem, boundary) = match kind {
        RequestKind::Multipart { boundary } => (Ecosystem::Pypi, boundary.clone()),
        RequestKind::Cargo => (Ecosystem::Cargo, String::new()),
        _ => (Ecosystem::Npm, String::new()),
    };
    let read = move |body: &mut SpooledBody| match ecosystem {
        Ecosystem::Pypi => packages::pypi(body.reader()?, &boundary).map_err(spool_error),
        Ecosystem::Cargo => Ok(packages::cargo(body.reader()?)),
        _ => packages::npm(body.plain()?)
            .map_err(|error| Error::invalid(format!("the request's body cannot be read: {error}"))),
    };
    Ok(read_blocking(spooled, read).await?.map(|package| (ecosystem, package)))
}

/// Describes the body for the user. Returns `None` if there is no body.
async fn payload(spooled: &mut Option<SpooledBody>) -> Result<Option<Payload>> {
    read_blocking(spooled, |body| {
        if !body.is_whole() || body.size == 0 {
            return Ok((!body.is_whole()).then_some(Payload::Stream));
        }
        let mut hash = HashWriter(Sha256::new());
        let size = io::copy(&mut body.reader()?, &mut hash).map_err(spool_error)?;
        let mut beginning = body.beginning(MAX_SHOWN + 1)?;
        let is_cut = beginning.len() > MAX_SHOWN;
        beginning.truncate(beginning.len() - api::incomplete_utf8_len(&beginning));
        let digest = Digest::from_sha256(hash.0.finalize().into());
        let beginning = String::from_utf8(beginning).ok();
        Ok(Some(Payload::Whole { size, digest, beginning, is_cut }))
    })
    .await
}

struct HashWriter(Sha256);

impl io::Write for HashWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
