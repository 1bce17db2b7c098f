//! When a request to a hub is tried again.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Error, Result, bail};
use mlkiln_http::Backoff;
use ureq::http::HeaderMap;

/// How often in a row mlkiln waits for as long as the hub asks. Its own client stops there too.
const MAX_WAITS: usize = 5;

/// The longest wait that is granted. The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// How often a wait looks at Ctrl-C.
const TICK: Duration = Duration::from_millis(50);

/// A failure that may pass: the network, or a busy server.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Unreachable {
    pub message: String,
    /// How long the server has asked to be left alone.
    pub asked_wait: Option<Duration>,
}

/// The tries that one request has left.
#[derive(Default)]
pub(crate) struct Retries {
    backoff: Backoff,
    waits: usize,
}

impl Retries {
    /// Waits until the request may be tried again after `error`, or fails with that error.
    pub fn pause_after(&mut self, error: Error) -> Result<()> {
        let pause = match error.downcast_ref::<Unreachable>().map(|it| it.asked_wait) {
            Some(None) => self.backoff.next().ok_or(error)?,
            Some(Some(wait)) if wait <= LONGEST_WAIT && self.waits < MAX_WAITS => {
                self.waits += 1;
                mlkiln_exec::status("Waiting", format_args!("{} s: {error}", wait.as_secs()));
                wait
            }
            Some(Some(wait)) => bail!(Unreachable {
                message: format!("{error}; try again in {} s", wait.as_secs()),
                asked_wait: None,
            }),
            None => return Err(error),
        };
        let began = Instant::now();
        while let Some(left) = pause.checked_sub(began.elapsed()) {
            std::thread::sleep(left.min(TICK));
            mlkiln_exec::check_interrupt()?;
        }
        Ok(())
    }
}

/// Calls `attempt` until it succeeds, fails for good, or has no tries left.
pub(crate) fn retrying<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut retries = Retries::default();
    loop {
        match attempt() {
            Err(error) => retries.pause_after(error)?,
            answer => return answer,
        }
    }
}

/// The wait that an answer asks for: until a used-up `RateLimit` is reset, else its `Retry-After`.
pub(crate) fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let until_reset = || {
        // As in `"api";r=0;t=55`: no request remains, for 55 seconds.
        let limit = header("ratelimit")?.replace(' ', "");
        let number =
            |name| limit.split([';', ',']).find_map(|it| it.strip_prefix(name)?.parse().ok());
        number("t=").filter(|_| number("r=") == Some(0u64))
    };
    let retry_after = || {
        let text = header("retry-after")?;
        let date = httpdate::parse_http_date(text).ok();
        let until = date.map(|date| date.duration_since(SystemTime::now()).unwrap_or_default());
        until.map(|wait| wait.as_secs()).or(text.parse().ok())
    };
    // The server has rounded down.
    Some(Duration::from_secs(until_reset().or_else(retry_after)?.saturating_add(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(headers: &[(&'static str, &str)]) -> Option<u64> {
        let parse =
            |(name, value): &(&'static str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        asked_wait(&headers.iter().map(parse).collect()).map(|wait| wait.as_secs())
    }

    #[test]
    fn a_used_up_limit_comes_before_retry_after() {
        assert_eq!(seconds(&[("ratelimit", "\"api\"; r=0; t=55"), ("retry-after", "3")]), Some(56));
        assert_eq!(seconds(&[("ratelimit", "\"api\";r=9;t=55"), ("retry-after", "3")]), Some(4));
        assert_eq!(seconds(&[("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")]), Some(1));
        assert_eq!(seconds(&[("ratelimit", "\"api\";r=9;t=55"), ("retry-after", "soon")]), None);
    }
}
