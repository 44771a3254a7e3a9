//! Builds the guest's network config, which makes its programs trust the proxy and find their registries.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;

use super::admission::Admission;
use super::authority::CertificateAuthority;
use super::presets::{ResolvedPresets, guest_path};
use super::secrets::SecretReader;
use super::sidecars::SidecarNetwork;
use super::ssh::remotes::SshRemotes;
use super::{dialer, roots, ssh};
use crate::api::Result;
use crate::policy::network::SecretSource;
use crate::wire::{AUTHORITY_FILE, FIREFOX_POLICIES, NetworkConfig};

/// Each of these variables names a bundle of certificate authorities to some family of programs.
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

/// Returns the variables of a client's environment that the proxy depends on.
pub fn variables() -> impl Iterator<Item = &'static str> {
    dialer::VARIABLES
        .into_iter()
        .chain([roots::VARIABLE])
        .chain(super::presets::VARIABLES)
        .chain(ssh::program::VARIABLES)
}

/// All that the guest is to be told about its network.
pub struct GuestSettings {
    pub network_config: NetworkConfig,
    /// There is a warning for each credential or preset that will not work.
    pub warnings: Vec<String>,
    /// The value of `Egress::settings_count` for which these settings were built.
    pub count: usize,
}

/// Builds the network config from the presets and the policy as they are now.
pub fn build(
    presets: &ResolvedPresets,
    admission: &Admission,
    authority: &CertificateAuthority,
    secrets: &SecretReader,
    sidecars: &dyn SidecarNetwork,
    ssh_remotes: &SshRemotes,
) -> Result<GuestSettings> {
    let policy = admission.policy()?;
    let reach = admission.reach();
    // Mistakes in these settings are reported now, and not by some later request.
    dialer::proxies(&policy, admission.caller())?;
    roots::extra(&policy, admission.caller())?;
    let mut trusted = vec![authority.certificate.clone()];
    if !policy.network.uninspected.is_empty() {
        trusted.extend(roots::all(&policy, admission.caller())?);
    }

    let [bundle, store, apt, wget] = ["ca.pem", "ca.jks", "apt.conf", "wgetrc"].map(guest_path);
    let mut env: Vec<_> = BUNDLE_VARIABLES.map(|name| (name.to_owned(), bundle.clone())).into();
    let others = [
        ("JAVA_TOOL_OPTIONS", format!("-Djavax.net.ssl.trustStore={store}")),
        ("APT_CONFIG", apt.clone()),
        ("SYSTEM_WGETRC", wget.clone()),
        // Chromium's own sandbox needs namespaces, which no command may make.
        ("CHROME_EXTRA_FLAGS", "--no-sandbox".into()),
        // Playwright's build of Firefox looks for its policies nowhere else.
        ("PLAYWRIGHT_FIREFOX_POLICIES_JSON", FIREFOX_POLICIES.into()),
    ];
    env.extend(others.map(|(name, value)| (name.into(), value)));
    let mut files = vec![
        (apt, format!("Acquire::https::CAInfo \"{bundle}\";\n").into_bytes()),
        (wget, format!("ca_certificate = {bundle}\n").into_bytes()),
        (bundle, pem(&trusted).into_bytes()),
        (store, java_store(&trusted)),
        (guest_path("cert9.db"), authority.nss_database.clone()),
        (guest_path(AUTHORITY_FILE), pem(&trusted[..1]).into_bytes()),
    ];

    if !ssh_remotes.git_config.is_empty() {
        // This is how git passes `-c` on. Every version reads it, and it replaces no file and no `GIT_CONFIG_COUNT`.
        let path = guest_path("gitconfig");
        env.push(("GIT_CONFIG_PARAMETERS".into(), format!("'include.path={path}'")));
        files.push((path, ssh_remotes.git_config.clone().into_bytes()));
    }

    let mut warnings = presets.warnings.clone();
    warnings.extend(ssh_remotes.warning.clone());
    for settings in &presets.settings {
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
            && let Err(error) = secrets.variable(name)
        {
            warnings.push(format!("{} gets no credential: {}", credential.host, error.message));
        }
    }
    let pinned = reach.registries.iter().filter(|registry| registry.is_pinned).map(|registry| &registry.at);
    let loopback = pinned.chain(&policy.network.model_endpoints).filter(|at| at.host.is_loopback());
    let loopback = loopback.map(|at| (at.host.to_string(), at.port));
    let published = sidecars.published().into_iter().map(|port| ("localhost".into(), port));
    let loopback = published.chain(loopback).collect();
    let unproxied = sidecars.unproxied();
    let files = files.into_iter().map(|(path, content)| (path, content.into())).collect();
    Ok(GuestSettings {
        network_config: NetworkConfig { env, files, loopback, unproxied },
        warnings,
        count: presets.settings.len(),
    })
}

fn pem(certificates: &[CertificateDer<'_>]) -> String {
    let block = |certificate: &CertificateDer<'_>| {
        let lines: Vec<_> = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    certificates.iter().map(block).collect()
}

/// Builds a key store in the JKS format, which every Java reads with no password. The store's own password is the
/// usual `changeit`.
fn java_store(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
    const TRUSTED_CERTIFICATE: usize = 2;
    let number = |value: usize, width: usize| (value as u64).to_be_bytes()[8 - width..].to_vec();
    let text = |text: &str| [number(text.len(), 2), text.into()].concat();
    let mut store = [MAGIC_AND_VERSION.into(), number(certificates.len(), 4)].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        let alias = text(&format!("authority-{index}"));
        let date = number(0, 8);
        let content = [text("X.509"), number(certificate.len(), 4), certificate.to_vec()].concat();
        store.extend([number(TRUSTED_CERTIFICATE, 4), alias, date, content].concat());
    }
    let password = "changeit".bytes().flat_map(|letter| [0, letter]);
    let digested: Vec<u8> = password.chain(*b"Mighty Aphrodite").chain(store.iter().copied()).collect();
    store.extend(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, &digested).as_ref());
    store
}
