//! Loads the certificate authorities that the proxy trusts: the system's, and the user's own.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use crate::api::{Caller, Error, Result};
use crate::policy::Policy;
use crate::util::text::strip_bom;

/// The variable by which a user tells their other programs of a company's certificate authority.
pub const VARIABLE: &str = "SSL_CERT_FILE";

static SYSTEM: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

/// Returns the authorities of `network.extra_ca`, of [`VARIABLE`] and of the system.
pub fn all(policy: &Policy, caller: &Caller) -> Result<Vec<CertificateDer<'static>>> {
    let named =
        caller.variable(VARIABLE).map(PathBuf::from).into_iter().flat_map(|file| read(&file)).flatten();
    Ok(extra(policy, caller)?.into_iter().chain(named).chain(SYSTEM.iter().cloned()).collect())
}

/// Returns the authorities of `network.extra_ca`.
pub fn extra(policy: &Policy, caller: &Caller) -> Result<Vec<CertificateDer<'static>>> {
    let mut found = Vec::new();
    for file in policy.network.extra_ca.iter().map(|file| caller.expand(&file.0)) {
        found.extend(read(&file).map_err(|cause| {
            Error::invalid(format!(
                "{}: {cause}. The user must correct network.extra_ca in {}",
                file.display(),
                policy.source.display()
            ))
        })?);
    }
    Ok(found)
}

fn read(file: &Path) -> std::result::Result<Vec<CertificateDer<'static>>, String> {
    let text = crate::store::read_settings(file).map_err(|error| error.to_string())?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(strip_bom(&text)).flatten().collect();
    if found.is_empty() { Err("it holds no certificate in PEM".into()) } else { Ok(found) }
}

/// Builds a TLS client's config that trusts only these authorities.
pub fn client(trusted: Vec<CertificateDer<'static>>) -> Result<ClientConfig> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(trusted);
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(builder.map_err(Error::internal)?.with_root_certificates(store).with_no_client_auth())
}

pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
