//! GET, HEAD and PUT: all that bazel-remote, WebDAV and S3 need.

use std::io::Read;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use mlkiln_http::{Client, Failure};
use ureq::Body;
use ureq::http::{HeaderName, HeaderValue, Request, Response};

use super::interface::Objects;
use super::s3::{self, Bucket};
use crate::address::{Address, Scheme};
use crate::health::{Fault, MIN_BYTES_PER_SECOND};

/// How much of an error's page is read.
const MAX_ERROR_PAGE: u64 = 1 << 16;

pub struct Http {
    access: Access,
    anonymous: bool,
    timeout: Duration,
    client: OnceLock<Client>,
}

enum Access {
    /// A server that takes `BASE/ac/HASH`, with credentials in headers.
    Plain {
        base: String,
        headers: Vec<(HeaderName, HeaderValue)>,
    },
    S3(Box<Bucket>),
}

impl Http {
    pub fn new(address: &Address, timeout: Duration) -> Result<Self> {
        let path = mlkiln_http::unescape(&address.path);
        let access = if address.scheme == Scheme::S3 {
            Access::S3(Bucket::from_env(&address.authority, path, address.anonymous)?.into())
        } else {
            let scheme =
                if address.scheme == (Scheme::Http { tls: true }) { "https" } else { "http" };
            let base =
                format!("{scheme}://{}/{}", address.authority, mlkiln_http::escape_path(&path));
            let base = base.trim_end_matches('/').to_owned();
            Access::Plain { base, headers: address.headers.clone() }
        };
        Ok(Self { access, anonymous: address.anonymous, timeout, client: OnceLock::new() })
    }

    /// Makes one request for `name`, a path below the cache's URL. A redirect is not followed: it
    /// would carry MLKILN_REMOTE_HEADER to another host.
    fn send(&self, method: &str, name: &str, body: Option<&[u8]>) -> Result<Response<Body>, Fault> {
        let (url, headers, uses_tls) = match &self.access {
            Access::Plain { base, headers } => {
                (format!("{base}/{name}"), &headers[..], base.starts_with("https"))
            }
            Access::S3(bucket) => (bucket.signed_url(method, name), &[][..], bucket.uses_tls()),
        };
        let client = self.client.get_or_init(|| {
            Client::new(self.timeout, uses_tls, |settings| {
                settings
                    .timeout_recv_response(Some(self.timeout * 2))
                    .allow_non_standard_methods(true)
                    .max_idle_connections(32)
                    .max_idle_connections_per_host(32)
            })
        });
        let mut request = Request::builder()
            .method(method)
            .uri(url)
            .body(())
            .map_err(|_| Fault::Permanent("has a URL that is not valid".to_owned()))?;
        request.headers_mut().extend(headers.iter().cloned());
        let response = match body {
            Some(bytes) => {
                request
                    .headers_mut()
                    .insert("content-type", HeaderValue::from_static("application/octet-stream"));
                client.send(request.map(|()| bytes))
            }
            None => client.send(request),
        };
        response.map_err(fault_of)
    }

    fn check(&self, method: &str, response: Response<Body>) -> Result<Response<Body>, Fault> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let mut answered = format!("answered {method} with {status}");
        // Reading the page to its end also keeps the connection.
        let mut page = Vec::new();
        if let Err(too_slow @ Fault::Permanent(_)) =
            self.read_body(response, MAX_ERROR_PAGE, &mut page)
        {
            return Err(too_slow);
        }
        let page = String::from_utf8_lossy(&page);
        if let (Access::S3(_), Some(code)) = (&self.access, s3::element(&page, "Code")) {
            answered += &format!(", {code}");
            if let Some(advice) = s3::advice(code, &page) {
                return Err(Fault::Permanent(format!("{answered} ({advice})")));
            }
        }
        let credentials = match self.access {
            _ if self.anonymous => "it gets no credentials until you name it",
            Access::Plain { .. } => "check MLKILN_REMOTE_TOKEN",
            Access::S3(_) => "check the AWS_ variables",
        };
        Err(match (status.as_u16(), method) {
            (404, "GET" | "HEAD") => Fault::Missing,
            (401 | 403 | 405, "PUT") => {
                Fault::Permanent(format!("{answered} ({credentials}, or pass --remote-read-only)"))
            }
            (401 | 403, _) => Fault::Permanent(format!("{answered} ({credentials})")),
            (300..=399, _) => {
                Fault::Permanent(format!("{answered} (check the URL, and for S3 the region)"))
            }
            (407, _) => {
                Fault::Permanent(format!("{answered} (put a login into the proxy's variable)"))
            }
            (413, _) => Fault::Permanent(format!("{answered} (let it accept bodies of 16 MB)")),
            (code, _) if mlkiln_http::is_transient(code) => Fault::Transient(answered),
            _ => Fault::Permanent(answered),
        })
    }

    /// Appends at most `limit` bytes of a body to `buffer`, unless the server trickles them.
    fn read_body(
        &self,
        response: Response<Body>,
        limit: u64,
        buffer: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let began = Instant::now();
        let mut body = response.into_body().into_reader().take(limit);
        let mut piece = [0; 1 << 16];
        loop {
            match body.read(&mut piece).map_err(|error| fault_of(error.into()))? {
                0 => return Ok(()),
                count => buffer.extend_from_slice(&piece[..count]),
            }
            if began.elapsed()
                > self.timeout + Duration::from_secs(buffer.len() as u64 / MIN_BYTES_PER_SECOND)
            {
                return Err(Fault::silent());
            }
        }
    }
}

impl Objects for Http {
    fn read(&self, area: &str, hash: &str, limit: u64, buffer: &mut Vec<u8>) -> Result<(), Fault> {
        let response = self.check("GET", self.send("GET", &format!("{area}/{hash}"), None)?)?;
        self.read_body(response, limit, buffer)
    }

    fn exists(&self, area: &str, hash: &str) -> Result<Option<bool>, Fault> {
        let response = self.send("HEAD", &format!("{area}/{hash}"), None)?;
        // Sending it again is harmless, so a server without HEAD is no fault.
        if matches!(response.status().as_u16(), 405 | 501) {
            return Ok(None);
        }
        Ok(Some(Fault::optional(self.check("HEAD", response))?.is_some()))
    }

    fn write(&self, area: &str, hash: &str, bytes: &[u8]) -> Result<(), Fault> {
        let put = || self.send("PUT", &format!("{area}/{hash}"), Some(bytes));
        let mut response = put()?;
        // WebDAV wants folders made first; servers differ in how they say so.
        if matches!(
            (response.status().as_u16(), &self.access),
            (404 | 409 | 500, Access::Plain { .. })
        ) {
            for folder in [String::new(), format!("{area}/")] {
                self.send("MKCOL", &folder, None)?;
            }
            response = put()?;
        }
        self.check("PUT", response).map(drop)
    }
}

fn fault_of(failure: Failure) -> Fault {
    match failure.is_timeout() {
        true => Fault::silent_through(failure.proxy.as_deref()),
        false => Fault::broken(failure),
    }
}
