//! How mlkiln speaks HTTP: the system's certificates, the usual proxy variables, and no wait
//! without end.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Settings for a client that gives up after `patience` without progress.
///
/// Every status is a response, not an error. `Authorization` follows a redirect only to the same
/// host. `SSL_CERT_FILE` and `SSL_CERT_DIR` replace the system's certificates, which take some
/// milliseconds to load and are left out unless `tls` is set.
pub fn client(patience: Duration, tls: bool) -> ConfigBuilder<AgentScope> {
    let roots = if tls { rustls_native_certs::load_native_certs().certs } else { Vec::new() };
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
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_per_read(Some(patience))
        .timeout_per_write(Some(patience))
}

/// The one TLS implementation in mlkiln.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Percent-encodes all of `text` but the characters that a URL never reserves.
pub fn escape(text: &str) -> String {
    text.bytes()
        .map(|byte| match byte {
            b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
            _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        })
        .collect()
}

/// Like [`escape`], but keeps each `/`.
pub fn escape_path(path: &str) -> String {
    path.split('/').map(escape).collect::<Vec<_>>().join("/")
}

/// `url` without the user name, password and query that it may carry, fit for a message.
pub fn redact(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").map_or(("", url), |(scheme, rest)| (scheme, rest));
    let rest = if scheme == "file" { rest } else { rest.rsplit('@').next().unwrap_or(rest) };
    let rest = rest.split('?').next().unwrap_or(rest);
    if scheme.is_empty() { rest.to_owned() } else { format!("{scheme}://{rest}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_leave_a_url() {
        assert_eq!(redact("https://me:p@s/s@host:1/a?token=x"), "https://host:1/a");
        assert_eq!(redact("file:///a@b"), "file:///a@b");
    }

    #[test]
    fn names_stay_text_in_a_url() {
        assert_eq!(escape_path("a b/é?#.json"), "a%20b/%C3%A9%3F%23.json");
        assert_eq!(escape("refs/pr/1"), "refs%2Fpr%2F1");
    }
}
