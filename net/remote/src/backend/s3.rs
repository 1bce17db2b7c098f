//! Where an S3 bucket is, and signed URLs for its objects.
//!
//! Credentials come from the environment only. No metadata service is ever asked for them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use rusty_s3::{Credentials, S3Action, UrlStyle};

use crate::address::variable;

/// How long a signature holds. It is used at once, but S3 allows clocks to differ by this much.
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// The objects below one prefix of a bucket.
pub struct Bucket {
    bucket: rusty_s3::Bucket,
    prefix: String,
    /// Without credentials, requests are anonymous.
    credentials: Option<Credentials>,
}

impl Bucket {
    pub fn from_env(name: &str, prefix: String, anonymous: bool) -> Result<Self> {
        let first = |names: &[&str]| names.iter().find_map(|name| variable(name));
        let region =
            first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or_else(|| "us-east-1".to_owned());
        let endpoint = first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
        // Amazon's certificate does not cover a host name with further dots.
        let in_path = endpoint.is_some() || name.contains('.');
        let style = if in_path { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let endpoint = endpoint.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let bucket = endpoint
            .parse()
            .ok()
            .and_then(|url| rusty_s3::Bucket::new(url, style, name.to_owned(), region).ok())
            .context("AWS_ENDPOINT_URL must be an http(s) URL, AWS_REGION a region, and the bucket's name lowercase")?;
        let keys = (variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"));
        let credentials = match (keys, variable("AWS_SESSION_TOKEN")) {
            _ if anonymous => None,
            ((Some(id), Some(secret)), Some(token)) => {
                Some(Credentials::new_with_token(id, secret, token))
            }
            ((Some(id), Some(secret)), None) => Some(Credentials::new(id, secret)),
            ((None, None), _) => None,
            _ => bail!("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither"),
        };
        Ok(Self { bucket, prefix, credentials })
    }

    pub fn uses_tls(&self) -> bool {
        self.bucket.base_url().scheme() == "https"
    }

    /// The URL for a GET, HEAD or PUT of the object `name`. It is a secret while it holds.
    pub fn signed_url(&self, method: &str, name: &str) -> String {
        let object = format!("{}/{name}", self.prefix);
        let object = object.trim_start_matches('/');
        let credentials = self.credentials.as_ref();
        let url = match method {
            "PUT" => self.bucket.put_object(credentials, object).sign(SIGNATURE_LIFETIME),
            "HEAD" => self.bucket.head_object(credentials, object).sign(SIGNATURE_LIFETIME),
            _ => self.bucket.get_object(credentials, object).sign(SIGNATURE_LIFETIME),
        };
        url.into()
    }
}
