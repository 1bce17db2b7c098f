//! Which failed requests are tried again, how often, and after what pause.

use std::time::Duration;

/// The longest pause, in milliseconds, before each further try of one request.
const PAUSES: [u64; 3] = [100, 400, 1200];

/// The pauses between the tries of one request. When they run out, the request has failed.
#[derive(Default)]
pub struct Backoff {
    failures: usize,
}

impl Iterator for Backoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let longest = *PAUSES.get(self.failures)?;
        self.failures += 1;
        // Clients that failed together must not come back together.
        Some(Duration::from_millis(fastrand::u64(longest / 2..=longest)))
    }
}

/// Whether a request that got this HTTP status may succeed if it is tried again.
pub fn is_transient(status: u16) -> bool {
    matches!(status, 408 | 429 | 500..)
}
