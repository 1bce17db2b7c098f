//! Where an S3 bucket is, signed URLs for its objects, and what its errors mean.
//!
//! Credentials come from the environment only. No metadata service is ever asked for them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use rusty_s3::{Credentials, S3Action, UrlStyle};
use ureq::http::Uri;

use crate::address::variable;

/// How long a signature holds. It is used at once, but S3 allows clocks to differ by this much.
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// The domains of Alibaba's OSS and Tencent's COS, which refuse a bucket's name in the path.
const VIRTUAL_HOSTS_ONLY: [&str; 2] = [".aliyuncs.com", ".myqcloud.com"];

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
        let style = match variable("AWS_S3_ADDRESSING_STYLE").map(|it| it.to_lowercase()).as_deref()
        {
            Some("virtual") => UrlStyle::VirtualHost,
            Some("path") => UrlStyle::Path,
            Some("auto") | None => usual_style(endpoint.as_deref(), name),
            Some(_) => bail!("AWS_S3_ADDRESSING_STYLE must be `virtual`, `path` or `auto`"),
        };
        let endpoint = endpoint.unwrap_or_else(|| amazon_endpoint(&region));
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

/// Whether the bucket's name goes into the host's name or the path, if the user does not say.
fn usual_style(endpoint: Option<&str>, bucket: &str) -> UrlStyle {
    let is_in_host = match endpoint.map(str::parse::<Uri>) {
        Some(endpoint) => endpoint.is_ok_and(|endpoint| {
            let host = endpoint.host().unwrap_or_default().to_lowercase();
            VIRTUAL_HOSTS_ONLY.iter().any(|domain| host.ends_with(domain))
        }),
        // Amazon's certificate does not cover a host name with further dots.
        None => !bucket.contains('.'),
    };
    if is_in_host { UrlStyle::VirtualHost } else { UrlStyle::Path }
}

fn amazon_endpoint(region: &str) -> String {
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    format!("https://s3.{region}.{domain}")
}

/// The text of an element of an error's XML, if it is one short word. The rest of the page may quote
/// the request, with its credentials.
pub fn element<'a>(page: &'a str, name: &str) -> Option<&'a str> {
    let text = page.split_once(&format!("<{name}>"))?.1.split_once('<')?.0;
    let is_word = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_word && (1..=64).contains(&text.len())).then_some(text)
}

/// What the user can do about an error's `code`, if trying again cannot help.
pub fn advice(code: &str, page: &str) -> Option<String> {
    let advice = match code {
        "AuthorizationHeaderMalformed"
        | "AuthorizationQueryParametersError"
        | "IllegalLocationConstraintException"
        | "InvalidRegion"
        | "PermanentRedirect" => {
            let region = element(page, "Region").unwrap_or("the bucket's region");
            return Some(format!("set AWS_REGION to {region}"));
        }
        "ExpiredToken" | "InvalidToken" | "InvalidTokenId" | "SecurityTokenExpired" => {
            "renew the keys and AWS_SESSION_TOKEN"
        }
        "RequestTimeTooSkewed" => "set this machine's clock",
        // That is how a signed URL is refused which starts in the future or has ended.
        "AccessDenied"
            if page.contains("<Message>Request has expired")
                || page.contains("<Message>Request is not") =>
        {
            "the signature's time is wrong; set this machine's clock"
        }
        "NoSuchBucket" => "create the bucket, or check its name",
        "InvalidAccessKeyId" => "check AWS_ACCESS_KEY_ID",
        "SignatureDoesNotMatch" => "check AWS_SECRET_ACCESS_KEY",
        "SecondLevelDomainForbidden" | "PathStyleDomainForbidden" => {
            "set AWS_S3_ADDRESSING_STYLE=virtual"
        }
        _ => return None,
    };
    Some(advice.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_service_gets_the_addresses_that_it_takes() {
        let is_in_host = |endpoint| matches!(usual_style(endpoint, "b"), UrlStyle::VirtualHost);
        assert!(is_in_host(Some("https://oss-cn-hangzhou.aliyuncs.com/")));
        assert!(is_in_host(Some("https://cos.ap-beijing.myqcloud.com:443")));
        assert!(is_in_host(None) && !is_in_host(Some("http://minio.example:9000")));
        assert_eq!(amazon_endpoint("cn-north-1"), "https://s3.cn-north-1.amazonaws.com.cn");
        assert_eq!(amazon_endpoint("ca-central-1"), "https://s3.ca-central-1.amazonaws.com");
    }
}
