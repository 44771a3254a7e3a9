//! What a sandbox is given so that its programs trust the proxy and find their registries.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;

use super::{Egress, roots, route};
use crate::api::Result;
use crate::policy::network::SecretSource;
use crate::wire::{Hookup, SPOOL_FOLDER};

/// Each names a file of authorities to some family of programs.
const BUNDLE_VARIABLES: [&str; 12] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "MAMBA_SSL_VERIFY",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// The variables of a client's environment that the proxy depends on.
pub fn variables() -> impl Iterator<Item = &'static str> {
    route::VARIABLES.into_iter().chain([roots::VARIABLE]).chain(super::presets::VARIABLES)
}

/// Where a file of the network's own goes.
pub fn place(name: &str) -> String {
    format!("{SPOOL_FOLDER}/{name}")
}

/// All that the guest is to be told about its network.
pub struct GuestSettings {
    pub hookup: Hookup,
    /// There is one for each credential or preset that will not work.
    pub warnings: Vec<String>,
    /// The value of [`Egress::settings_count`] that it was made for.
    pub count: usize,
}

impl Egress {
    /// Counts the package managers' settings. The count grows when a preset is opened.
    pub fn settings_count(&self) -> usize {
        self.survey.findings().settings.len()
    }

    pub fn guest_settings(&self) -> Result<GuestSettings> {
        let findings = self.survey.findings();
        let policy = self.policy()?;
        let reach = self.reach();
        // Mistakes in these are told now, and not by some later request.
        route::proxies(&policy, self.asker.caller())?;
        roots::extra(&policy, self.asker.caller())?;
        let mut trusted = vec![self.authority.certificate.clone()];
        if !policy.network.uninspected.is_empty() {
            trusted.extend(roots::all(&policy, self.asker.caller())?);
        }

        let [bundle, store, apt, wget] = ["ca.pem", "ca.jks", "apt.conf", "wgetrc"].map(place);
        let mut env: Vec<_> = BUNDLE_VARIABLES.map(|name| (name.to_owned(), bundle.clone())).into();
        let others = [
            ("JAVA_TOOL_OPTIONS", format!("-Djavax.net.ssl.trustStore={store}")),
            ("APT_CONFIG", apt.clone()),
            ("SYSTEM_WGETRC", wget.clone()),
        ];
        env.extend(others.map(|(name, value)| (name.into(), value)));
        let mut files = vec![
            (apt, format!("Acquire::https::CAInfo \"{bundle}\";\n").into_bytes()),
            (wget, format!("ca_certificate = {bundle}\n").into_bytes()),
            (bundle, pem(&trusted).into_bytes()),
            (store, java_store(&trusted)),
        ];

        let mut warnings = findings.warnings.clone();
        for settings in &findings.settings {
            env.extend(settings.env.iter().cloned());
            for (path, content) in &settings.files {
                match files.iter_mut().find(|(known, _)| known == path) {
                    Some((_, known)) => known.extend(content.bytes()),
                    None => files.push((path.clone(), content.clone().into_bytes())),
                }
            }
        }
        for credential in policy.credentials.iter().filter(|credential| credential.is_for(reach.phase)) {
            env.extend(credential.variable.clone().zip(credential.placeholder()));
            if let SecretSource::Env(name) = &credential.source
                && let Err(error) = self.vault.variable(name)
            {
                warnings.push(format!("{} gets no credential: {}", credential.host, error.message));
            }
        }
        let loopback =
            reach.registries.iter().filter(|registry| registry.is_pinned && registry.at.host.is_loopback());
        let loopback = loopback.map(|registry| (registry.at.host.to_string(), registry.at.port));
        let published = self.neighbours.published().into_iter().map(|port| ("localhost".into(), port));
        let (loopback, unproxied) = (published.chain(loopback).collect(), self.neighbours.unproxied());
        let files = files.into_iter().map(|(path, content)| (path, content.into())).collect();
        Ok(GuestSettings {
            hookup: Hookup { env, files, loopback, unproxied },
            warnings,
            count: findings.settings.len(),
        })
    }
}

fn pem(certificates: &[CertificateDer<'_>]) -> String {
    let block = |certificate: &CertificateDer<'_>| {
        let lines: Vec<_> = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    certificates.iter().map(block).collect()
}

/// A key store in the JKS format, which every Java reads with no password. Its own is the usual one.
fn java_store(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: usize = 2;
    let number = |value: usize, width: usize| (value as u64).to_be_bytes()[8 - width..].to_vec();
    let text = |text: &str| [number(text.len(), 2), text.into()].concat();
    let mut store = [MAGIC_AND_VERSION.into(), number(certificates.len(), 4)].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let (alias, date) = (text(&format!("authority-{index}")), number(0, 8));
        let content = [text("X.509"), number(certificate.len(), 4), certificate.to_vec()].concat();
        store.extend([number(TRUSTED_CERTIFICATE, 4), alias, date, content].concat());
    }
    let password = "changeit".bytes().flat_map(|letter| [0, letter]);
    let sealed: Vec<u8> = password.chain(*b"Mighty Aphrodite").chain(store.iter().copied()).collect();
    store.extend(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, &sealed).as_ref());
    store
}
