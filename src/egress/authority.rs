//! A sandbox's own certificate authority. Its key stays in the daemon's memory, and goes with the sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use super::{nss, roots};
use crate::api::{Error, Host, Result, SandboxId};
use crate::util::lock;

const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_CACHED_CONFIGS: usize = 256;

/// A protocol's ALPN name, if the program offered any.
type Protocol = Option<Vec<u8>>;

pub struct CertificateAuthority {
    pub certificate: CertificateDer<'static>,
    /// The certificate in the form that Chromium reads.
    pub nss_database: Vec<u8>,
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<HashMap<(Host, Protocol), Arc<ServerConfig>>>,
}

impl CertificateAuthority {
    pub fn new(sandbox: &SandboxId) -> Result<Self> {
        let mut params = params(&format!("Fumehood {sandbox}"), Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate().map_err(Error::internal)?;
        let certificate: CertificateDer<'_> = params.self_signed(&key).map_err(Error::internal)?.into();
        let nss_database = nss::database(&certificate)?;
        Ok(Self { certificate, nss_database, issuer: Issuer::new(params, key), servers: Mutex::default() })
    }

    /// Returns the TLS config with which the proxy passes for a host and speaks this protocol.
    pub fn server_for(&self, host: &Host, protocol: Protocol) -> Result<Arc<ServerConfig>> {
        let key = (host.clone(), protocol);
        let mut servers = lock(&self.servers);
        if let Some(known) = servers.get(&key) {
            return Ok(known.clone());
        } else if servers.len() >= MAX_CACHED_CONFIGS {
            servers.clear();
        }
        let mut server = self.issue(host)?;
        server.alpn_protocols.extend(key.1.clone());
        Ok(servers.entry(key).or_insert(Arc::new(server)).clone())
    }

    fn issue(&self, host: &Host) -> Result<ServerConfig> {
        let name = host.to_string().trim_matches(['[', ']']).to_owned();
        let mut params = params("Fumehood proxy", vec![name])?;
        // Python verifies strictly from 3.13 on, and wants all of these.
        params.use_authority_key_identifier_extension = true;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(Error::internal)?;
        let chain = vec![params.signed_by(&key, &self.issuer).map_err(Error::internal)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let builder =
            ServerConfig::builder_with_provider(roots::provider()).with_safe_default_protocol_versions();
        builder
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(Error::internal)
    }
}

fn params(title: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names).map_err(Error::internal)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, title);
    params.serial_number = Some(SerialNumber::from(getrandom::u64().map_err(Error::internal)? | 1));
    // The clock of an engine's virtual machine may be well behind.
    params.not_before = (SystemTime::now() - 30 * DAY).into();
    params.not_after = (SystemTime::now() + 360 * DAY).into();
    Ok(params)
}
