//! The settings of an HTTP client, and of TLS.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Settings for a client that gives up after `timeout` without progress.
///
/// Every status is a response, not an error. `Authorization` follows a redirect only to the same
/// host. Proxies come from the usual variables. Certificates take some milliseconds to load, and
/// are left out unless `tls` is set.
pub fn client(timeout: Duration, tls: bool) -> ConfigBuilder<AgentScope> {
    let roots = if tls { trusted_roots() } else { Vec::new() };
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(crypto())
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("mlkiln/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout))
        .timeout_per_write(Some(timeout))
}

/// The system's certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name instead.
pub fn trusted_roots() -> Vec<rustls::pki_types::CertificateDer<'static>> {
    rustls_native_certs::load_native_certs().certs
}

/// The one TLS implementation in mlkiln.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
