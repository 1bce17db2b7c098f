//! Text into and out of URLs.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// All but the characters that a URL never reserves.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

/// Percent-encodes `text` as one segment of a path.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Percent-encodes each segment of `path`, and keeps the slashes.
pub fn escape_path(path: &str) -> String {
    utf8_percent_encode(path, RESERVED_IN_PATH).to_string()
}

/// Undoes percent-encoding. A `%` that starts no code stays.
pub fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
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
