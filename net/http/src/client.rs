//! An HTTP client, and the settings of TLS.

use std::sync::Arc;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::http::header::{AUTHORIZATION, COOKIE, LOCATION};
use ureq::http::{HeaderMap, Request, Response};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, AsSendBody, Body, Error};
use url::Url;

use crate::failure::Failure;
use crate::proxy::proxy_for;

/// How many redirects in a row are followed.
const MAX_REDIRECTS: usize = 10;

/// Sends each request through the proxy that serves its address. Every status is a response, not an
/// error.
pub struct Client(Agent);

impl Client {
    /// A client that gives up after `timeout` without progress, with the further settings of
    /// `adjust`. Certificates take some milliseconds to load, and are left out unless `tls` is set.
    pub fn new(
        timeout: Duration,
        tls: bool,
        adjust: impl FnOnce(ConfigBuilder<AgentScope>) -> ConfigBuilder<AgentScope>,
    ) -> Self {
        let roots = if tls { trusted_roots() } else { Vec::new() };
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto())
            .root_certs(RootCerts::Specific(Arc::new(roots)))
            .build();
        let settings = Agent::config_builder()
            .tls_config(tls)
            .user_agent(concat!("mlkiln/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Self(adjust(settings).build().new_agent())
    }

    /// Makes one request. A redirect is a response like any other.
    pub fn send(&self, request: Request<impl AsSendBody>) -> Result<Response<Body>, Failure> {
        let uri = request.uri();
        let proxy = proxy_for(uri.scheme_str().unwrap_or("http"), uri.host().unwrap_or_default());
        let proxy = proxy.map_err(std::io::Error::other)?;
        let request = self.0.configure_request(request).proxy(proxy.clone()).build();
        self.0.run(request).map_err(|error| Failure::through(proxy.as_ref(), error))
    }

    /// Gets `url`, following redirects. Credentials among the `headers` go no further than the
    /// first scheme, host and port.
    pub fn get(&self, url: &str, mut headers: HeaderMap) -> Result<Response<Body>, Failure> {
        let invalid = |error: url::ParseError| Error::BadUri(error.to_string());
        let mut url = Url::parse(url).map_err(invalid)?;
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::get(url.as_str()).body(()).map_err(Error::from)?;
            request.headers_mut().clone_from(&headers);
            let response = self.send(request)?;
            let location = response.headers().get(LOCATION).and_then(|to| to.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            let next = url.join(location).map_err(invalid)?;
            let is_upgrade = next.host() == url.host()
                && [url.scheme(), next.scheme()] == ["http", "https"]
                && next.port().is_none();
            if next.origin() != url.origin() && !is_upgrade {
                headers.remove(AUTHORIZATION);
                headers.remove(COOKIE);
            }
            url = next;
        }
        Err(Error::TooManyRedirects.into())
    }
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
