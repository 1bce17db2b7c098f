//! A server's URL, with its secrets set apart so that no message can hold them.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine as _;
use mlkiln_http::unescape;
use ureq::http::{HeaderName, HeaderValue, Uri};

/// What kind of server a URL names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    File,
    Http { tls: bool },
    S3,
    Grpc { tls: bool },
}

/// A checked URL. It displays without credentials.
#[derive(Clone, PartialEq)]
pub struct Address {
    pub scheme: Scheme,
    /// The host and port, or the bucket; empty for a folder.
    pub authority: String,
    /// Without a slash at either end, but for a folder, where it is the decoded path.
    pub path: String,
    /// What authenticates each request.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// Whether requests go without any of the user's credentials.
    pub anonymous: bool,
    shown: String,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        const EXPECTED: &str = "it must start with file://, http(s)://, s3:// or grpc(s)://";
        let (word, rest) = url.split_once("://").context(EXPECTED)?;
        let scheme = match word {
            "file" => Scheme::File,
            "http" | "https" => Scheme::Http { tls: word == "https" },
            "s3" => Scheme::S3,
            "grpc" | "grpcs" => Scheme::Grpc { tls: word == "grpcs" },
            _ => bail!(EXPECTED),
        };
        if scheme == Scheme::File {
            ensure!(!rest.is_empty(), "it names no folder");
            let (authority, headers) = Default::default();
            return Ok(Self {
                scheme,
                authority,
                path: unescape(rest),
                headers,
                anonymous: false,
                shown: url.to_owned(),
            });
        }
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
        ensure!(
            !rest.contains(['?', '#']),
            "it cannot have a query; put a token in MLKILN_REMOTE_TOKEN"
        );
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let uri = format!("http://{rest}")
            .parse::<Uri>()
            .ok()
            .filter(|uri| uri.host().is_some_and(|host| !host.is_empty()));
        let uri = uri.context("its host or path is not valid")?;
        ensure!(uri.host() == Some(authority) || uri.port().is_some(), "its port is not valid");
        Ok(Self {
            scheme,
            authority: authority.to_owned(),
            path: path.trim_matches('/').to_owned(),
            headers: credentials(login)?,
            anonymous: false,
            shown: format!("{word}://{}", rest.trim_end_matches('/')),
        })
    }

    /// Whether the environment holds credentials for a server of this kind.
    pub fn has_credentials(&self) -> bool {
        match self.scheme {
            Scheme::S3 => variable("AWS_ACCESS_KEY_ID").is_some(),
            _ => !self.headers.is_empty(),
        }
    }

    /// The same address, to which no credentials are sent.
    pub fn without_credentials(self) -> Self {
        Self { headers: Vec::new(), anonymous: true, ..self }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

/// A variable that is set and not empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn credentials(login: Option<&str>) -> Result<Vec<(HeaderName, HeaderValue)>> {
    let basic = login
        .map(|login| format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(unescape(login))));
    let authorization =
        basic.or_else(|| Some(format!("Bearer {}", variable("MLKILN_REMOTE_TOKEN")?)));
    let lines = authorization.map(|value| format!("authorization: {value}")).into_iter();
    let header = |line: String| {
        let (name, value) = line.split_once(':')?;
        let mut value = HeaderValue::from_str(value.trim()).ok()?;
        value.set_sensitive(true);
        Some((name.trim().parse().ok()?, value))
    };
    let headers = lines.chain(variable("MLKILN_REMOTE_HEADER")).map(header).collect::<Option<_>>();
    headers.context("MLKILN_REMOTE_TOKEN must be one line, and MLKILN_REMOTE_HEADER `NAME: VALUE`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_becomes_a_header_and_is_not_shown() {
        let address = Address::parse("https://me:p%40/ss@host:8080/a/b/").unwrap();
        assert_eq!(address.to_string(), "https://host:8080/a/b");
        assert_eq!((&*address.authority, &*address.path), ("host:8080", "a/b"));
        assert_eq!(address.headers[0].1, "Basic bWU6cEAvc3M=");
    }

    #[test]
    fn a_folder_may_be_written_plainly_or_escaped() {
        for url in ["file:///a b/é 100%", "file:///a%20b/%C3%A9 100%"] {
            assert_eq!(Address::parse(url).unwrap().path, "/a b/é 100%");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        for url in
            ["secret", "ftp://secret", "http://", "http://h:secret", "http://h/?secret", "file://"]
        {
            assert!(!Address::parse(url).err().expect(url).to_string().contains("secret"));
        }
    }
}
