//! Where an S3 bucket is, and AWS Signature Version 4.
//!
//! Credentials come from the environment only. No metadata service is ever asked for them.

use anyhow::{Context, Result, ensure};
use ring::hmac;
use ureq::http::{HeaderValue, Request, Uri};

use crate::address::variable;
use crate::link::Fault;
use crate::proto::Digest;

pub struct Bucket {
    pub url: String,
    region: String,
    /// Without keys, requests are anonymous.
    keys: Option<(String, String)>,
    session: Option<String>,
}

impl Bucket {
    pub fn from_env(name: &str) -> Result<Self> {
        let first = |names: &[&str]| names.iter().find_map(|name| variable(name));
        let region =
            first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or_else(|| "us-east-1".to_owned());
        let url = match first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]) {
            Some(endpoint) => format!("{}/{name}", endpoint.trim_end_matches('/')),
            // Amazon's certificate does not cover a host name with further dots.
            None if name.contains('.') => format!("https://s3.{region}.amazonaws.com/{name}"),
            None => format!("https://{name}.s3.{region}.amazonaws.com"),
        };
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        uri.context("AWS_ENDPOINT_URL must be an http(s) URL, and AWS_REGION a region")?;
        let (id, secret) = (variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"));
        ensure!(
            id.is_some() == secret.is_some(),
            "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither"
        );
        Ok(Self { url, region, keys: id.zip(secret), session: variable("AWS_SESSION_TOKEN") })
    }

    /// Signs a request without a query, whose body has the digest `content`.
    pub fn sign(&self, request: &mut Request<()>, content: Option<&Digest>) -> Result<(), Fault> {
        let Some((id, secret)) = &self.keys else { return Ok(()) };
        let time = timestamp(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let payload = content.cloned().unwrap_or_else(|| Digest::of(b"")).hash;
        let host = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let mut headers = vec![
            ("host", host),
            ("x-amz-content-sha256", payload.clone()),
            ("x-amz-date", time.clone()),
        ];
        headers.extend(self.session.clone().map(|token| ("x-amz-security-token", token)));

        let names = headers.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
        let lines: String =
            headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let canonical = format!(
            "{}\n{}\n\n{lines}\n{names}\n{payload}",
            request.method(),
            request.uri().path()
        );
        let scope = [&time[..8], &self.region, "s3", "aws4_request"];
        let path = scope.join("/");
        let text =
            format!("AWS4-HMAC-SHA256\n{time}\n{path}\n{}", Digest::of(canonical.as_bytes()).hash);
        let step = |key: Vec<u8>, text: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
        };
        let signature = hex::encode(
            scope.into_iter().chain([&*text]).fold(format!("AWS4{secret}").into(), step),
        );
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={id}/{path}, SignedHeaders={names}, Signature={signature}"
        );

        for (name, value) in headers.into_iter().chain([("authorization", authorization)]) {
            let unfit = |_| {
                Fault::Lasting(
                    "cannot be asked: an AWS_ variable holds a control character".to_owned(),
                )
            };
            request.headers_mut().insert(name, HeaderValue::try_from(value).map_err(unfit)?);
        }
        Ok(())
    }
}

/// Seconds since 1970 as `YYYYMMDDTHHMMSSZ`.
fn timestamp(seconds: u64) -> String {
    let (mut year, mut month, mut day) = (1970_u64, 1, seconds / 86_400);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < length {
            let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
            return format!("{year}{month:02}{:02}T{hour:02}{minute:02}{second:02}Z", day + 1);
        }
        (year, month, day) = (year + month / 12, month % 12 + 1, day - length);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn timestamps_follow_the_calendar() {
        // From `date -u -d @SECONDS +%Y%m%dT%H%M%SZ`.
        assert_eq!(super::timestamp(0), "19700101T000000Z");
        assert_eq!(super::timestamp(1_709_251_199), "20240229T235959Z");
        assert_eq!(super::timestamp(1_798_761_600), "20270101T000000Z");
    }
}
