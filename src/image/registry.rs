//! Pulling from a registry. Every manifest and blob is checked against the digest that led to it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Fault, OciErrorCode};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};
use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;

use super::intake::{ARCHITECTURE, Intake, MAX_JSON};
use super::layer::{self, refusal};
use super::login::{self, Login};
use super::{Image, Library, Meter};
use crate::api::{self, Digest, Error, ImageRef, Result};
use crate::gate::{Asker, Permit, Pull};
use crate::util::blocking;

pub const VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// For a whole manifest, and for silence within a blob.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const DOWNLOADS_AT_ONCE: usize = 3;
const ACCEPTED: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// A descriptor's `urls` are left unread: they would lead to hosts that policy never saw.
#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub digest: Digest,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Manifest {
    Index { manifests: Vec<Descriptor> },
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

impl Manifest {
    pub const MAX_DEPTH: usize = 4;
}

impl Descriptor {
    pub fn for_this_machine(choices: Vec<Self>) -> io::Result<Self> {
        let fits = |platform: &Platform| platform.os == "linux" && platform.architecture == ARCHITECTURE;
        let found = choices.into_iter().find(|choice| choice.platform.as_ref().is_none_or(fits));
        found.ok_or_else(|| refusal(format!("it has no image for linux/{ARCHITECTURE}")))
    }
}

/// Fetches what the library lacks of an image, and pins it under its reference.
pub async fn pull(
    library: &Library,
    asker: &Asker,
    permit: Permit<Pull>,
    meter: &Meter,
) -> Result<Arc<Image>> {
    let Pull { image, mirror, .. } = permit.into_inner();
    meter.begin(format!("looking for {image}"), 0);
    let (library, origin) = (library.clone(), image.to_string());
    let mut intake = blocking(move || Intake::new(&library, origin)).await?;
    let remote = Remote::reach(&image, mirror, asker, &intake).await?;
    let (digest, config, layers) = remote.manifest().await?;

    let file = remote.download(&config, MAX_JSON, None).await?;
    let record = intake.record(&tokio::fs::read(file).await.map_err(|error| intake.failed(error))?)?;
    if record.layers.len() != layers.len() {
        return Err(intake.refuse("its manifest and its configuration list different layers"));
    }
    let missing = layers.into_iter().zip(&record.layers).filter(|(_, plain)| !intake.has(plain));
    let mut missing: Vec<_> = missing.map(|(layer, _)| layer).collect();
    missing.sort_by(|a, b| a.digest.cmp(&b.digest));
    missing.dedup_by(|a, b| a.digest == b.digest);
    let total = missing.iter().fold(0u64, |total, layer| total.saturating_add(layer.size));
    meter.begin(format!("pulling {image}"), total);
    let downloads: Vec<_> =
        missing.iter().map(|layer| remote.download(layer, layer::MAX_BYTES, Some(meter))).collect();
    let files: Vec<_> = stream::iter(downloads).buffer_unordered(DOWNLOADS_AT_ONCE).try_collect().await?;

    meter.begin(format!("checking {image}"), total);
    let (meter, pin) = (meter.clone(), image.to_string());
    blocking(move || {
        files.iter().try_for_each(|file| intake.check(file, &meter).map(drop))?;
        intake.finish(&record, &pin, Some(digest))
    })
    .await
}

/// Refuses a user of a shared server an image that takes a login of the operator's which they may not use.
/// The registry is asked even if the library has the image, since that login may have brought it.
pub async fn check_access(asker: &Asker, image: &ImageRef, mirror: Option<String>) -> Result<()> {
    let reference = through(mirror, image);
    let (host, team) = (reference.resolve_registry(), &asker.policy.team);
    if team.may_use_login(host) || login::find(asker.caller(), host).await.auth == RegistryAuth::Anonymous {
        return Ok(());
    }
    let client = client_for(asker, host, Some(CONNECT_TIMEOUT))?;
    client.fetch_manifest_digest(&reference, &RegistryAuth::Anonymous).await.map(drop).map_err(|fault| {
        Error::denied(format!(
            "{host} does not show {image} without a login ({}). Check its name, or ask the server's operator to name you for {host:?} in team.logins",
            causes(&fault)
        ))
    })
}

fn through(mirror: Option<String>, image: &ImageRef) -> Reference {
    let mut reference = Reference::clone(image);
    mirror.into_iter().for_each(|mirror| reference.set_mirror_registry(mirror));
    reference
}

struct Remote<'a> {
    client: Client,
    reference: Reference,
    login: Login,
    intake: &'a Intake,
}

impl<'a> Remote<'a> {
    async fn reach(
        image: &ImageRef,
        mirror: Option<String>,
        asker: &Asker,
        intake: &'a Intake,
    ) -> Result<Self> {
        let reference = through(mirror, image);
        let host = reference.resolve_registry();
        let (caller, client) = (asker.caller(), client_for(asker, host, Some(STALL_TIMEOUT))?);
        Ok(Self { client, login: login::find(caller, host).await, reference, intake })
    }

    /// The digest that the reference stands for, and this machine's configuration and layers.
    async fn manifest(&self) -> Result<(Digest, Descriptor, Vec<Descriptor>)> {
        let (mut reference, mut first) = (self.reference.clone(), None);
        for _ in 0..Manifest::MAX_DEPTH {
            let asked = self.client.pull_manifest_raw(&reference, &self.login.auth, &ACCEPTED);
            let answer =
                tokio::time::timeout(STALL_TIMEOUT, asked).await.map_err(|late| self.unreachable(&late))?;
            let (body, _) = answer.map_err(|fault| self.explain(&fault))?;
            let digest = Digest::of(&body);
            if let Some(wanted) = reference.digest().filter(|wanted| **wanted != *digest) {
                return Err(self.intake.refuse(format!("the registry sent {digest} for {wanted}")));
            }
            let first = first.get_or_insert(digest);
            match serde_json::from_slice(&body).ok().filter(|_| body.len() as u64 <= MAX_JSON) {
                Some(Manifest::Image { config, layers }) => return Ok((first.clone(), config, layers)),
                Some(Manifest::Index { manifests }) => {
                    let ours =
                        Descriptor::for_this_machine(manifests).map_err(|error| self.intake.refuse(error))?;
                    reference = reference.clone_with_digest(ours.digest.to_string());
                }
                None => break,
            }
        }
        Err(self.intake.refuse("its manifest is not that of an OCI or Docker image"))
    }

    async fn download(&self, blob: &Descriptor, limit: u64, meter: Option<&Meter>) -> Result<PathBuf> {
        let Descriptor { digest, size, .. } = blob;
        if *size > limit {
            return Err(self.intake.refuse(format!("{digest} has {size} bytes, and the limit is {limit}")));
        }
        let (path, failed) = (self.intake.scratch.path.join(digest.hex()), |error| self.intake.failed(error));
        let mut file = tokio::fs::File::create(&path).await.map_err(failed)?;
        let answer = self.client.pull_blob_stream(&self.reference, &**digest).await;
        let mut chunks = answer.map_err(|fault| self.explain(&fault))?.stream;
        let (mut hash, mut received) = (Sha256::new(), 0);
        while received < *size {
            let Some(chunk) = chunks.next().await else { break };
            let chunk = chunk.map_err(|error| self.unreachable(&error))?;
            received += chunk.len() as u64;
            hash.update(&chunk);
            file.write_all(&chunk).await.map_err(failed)?;
            meter.inspect(|meter| meter.add(chunk.len()));
        }
        let found = Digest::from_sha256(hash.finalize().into());
        if found != *digest {
            return Err(self.intake.refuse(format!("the registry sent {found} for {digest}")));
        }
        file.flush().await.map(|()| path).map_err(failed)
    }

    fn explain(&self, fault: &Fault) -> Error {
        use OciErrorCode::{Denied, Unauthorized};
        let (image, registry) = (&self.reference, self.reference.resolve_registry());
        match fault {
            Fault::DigestError(error) => self.intake.refuse(format!("a digest is wrong ({error})")),
            _ if is_absence(fault) => Error::not_found(format!(
                "{registry} has no image {image}. Check its name, and its tag or digest"
            )),
            _ if has_code(fault, &[Unauthorized, Denied])
                || matches!(fault, Fault::UnauthorizedError { .. } | Fault::AuthenticationFailure(_)) =>
            {
                Error::not_found(format!(
                    "{registry} has no image {image}, or does not show it {}. Check its name, or have the user run `docker login`",
                    self.login.account
                ))
            }
            _ => self.unreachable(fault),
        }
    }

    fn unreachable(&self, error: &dyn std::error::Error) -> Error {
        Error::unavailable(format!(
            "cannot pull {}: {}. Check the network, or bring the image with `fumehood template import`",
            self.reference,
            causes(error)
        ))
    }
}

fn has_code(fault: &Fault, codes: &[OciErrorCode]) -> bool {
    matches!(fault, Fault::RegistryError { envelope, .. } if envelope.errors.iter().any(|error| codes.contains(&error.code)))
}

pub(super) fn is_absence(fault: &Fault) -> bool {
    use OciErrorCode::{ManifestUnknown, NameUnknown, NotFound};
    has_code(fault, &[ManifestUnknown, NameUnknown, NotFound])
        || matches!(fault, Fault::ServerError { code: 404, .. })
}

/// `stall` bounds the wait for an answer to begin too, which for an upload is all of that.
pub(super) fn client_for(asker: &Asker, host: &str, stall: Option<Duration>) -> Result<Client> {
    let caller = asker.caller();
    let client = Client::try_from(ClientConfig {
        protocol: if is_loopback(host) { ClientProtocol::Http } else { ClientProtocol::Https },
        extra_root_certificates: authorities(asker, host),
        https_proxy: asker.policy.upstream(caller, "HTTPS_PROXY").map(Into::into),
        no_proxy: caller.proxy_variable("NO_PROXY").map(Into::into),
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: stall,
        use_monolithic_push: true,
        user_agent: concat!("fumehood/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    });
    client.map_err(|error| {
        Error::unavailable(format!(
            "cannot reach {host}: {}. Check HTTPS_PROXY and the system's certificates",
            causes(&error)
        ))
    })
}

/// An address with a query may hold a token, so each is cut there.
pub fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string);
    let text = chain.collect::<Vec<_>>().join(": ");
    let words: Vec<_> = text.split(' ').map(|word| word.split('?').next().unwrap_or_default()).collect();
    api::printable(&api::abridged(&words.join(" "), 400))
}

/// Only there is plain HTTP spoken, as container engines do.
fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    host == "localhost" || host.parse::<std::net::Ipv4Addr>().is_ok_and(|address| address.is_loopback())
}

/// The certificate authorities that the user's container tools trust for this registry.
fn authorities(asker: &Asker, registry: &str) -> Vec<Certificate> {
    let caller = asker.caller();
    let extra = asker.policy.network.extra_ca.iter().map(|file| caller.expand(&file.0));
    let folders = [login::docker_folder(caller), "/etc/docker".into(), "/etc/containers".into()];
    let files =
        folders.into_iter().flat_map(|folder| std::fs::read_dir(folder.join("certs.d").join(registry)));
    let is_authority = |path: &PathBuf| Path::extension(path).is_some_and(|extension| extension == "crt");
    (files
        .flatten()
        .flatten()
        .map(|file| file.path())
        .filter(is_authority)
        .chain(extra)
        .flat_map(std::fs::read))
    .map(|data| Certificate { encoding: CertificateEncoding::Pem, data })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_spoken_to_in_the_clear() {
        assert!(["localhost", "localhost:5000", "127.0.0.1:1"].into_iter().all(is_loopback));
        assert!(
            !["localhost.example.com", "127.0.0.1.example.com", "192.0.2.1:5000"]
                .into_iter()
                .any(is_loopback)
        );
    }
}
