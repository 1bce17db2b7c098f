//! What is done about a server's faults: a few quick retries, then one warning and no more requests.

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use mlkiln_exec::check_interrupt;

/// The milliseconds that all requests together may pause, so that a server which fails every other
/// request is given up too.
const PAUSE_BUDGET: i64 = 11_000;
/// The milliseconds of the budget that a successful request earns back.
const EARNED: i64 = 20;

/// A transfer that is slower than this, once the timeout has passed, counts as hanging.
pub const MIN_BYTES_PER_SECOND: u64 = 16 << 10;

/// Why a request failed. The text ends the sentence "The server ...", and holds no secret.
#[derive(Debug)]
pub enum Fault {
    /// Trying again may help.
    Transient(String),
    /// Trying again will not help, or would take too long.
    Permanent(String),
    /// There is no such entry.
    Missing,
}

impl Fault {
    pub fn silent() -> Self {
        Self::silent_through(None)
    }

    /// A timeout, for which the `proxy` on the way may be to blame.
    pub fn silent_through(proxy: Option<&str>) -> Self {
        let through = proxy.map(|proxy| format!(", through the proxy {proxy}"));
        Self::Permanent(format!("does not answer in time{}", through.unwrap_or_default()))
    }

    pub fn broken(cause: impl Display) -> Self {
        Self::Transient(format!("cannot be reached, or broke off ({cause})"))
    }

    /// A failure of this machine, such as of its disk, during a transfer.
    pub fn local(cause: impl Display) -> Self {
        Self::Permanent(format!("cannot be used ({cause})"))
    }

    pub fn garbled() -> Self {
        Self::Permanent("gave an answer that makes no sense".to_owned())
    }

    /// `None` for an entry that is missing.
    pub fn optional<T>(result: Result<T, Self>) -> Result<Option<T>, Self> {
        match result {
            Err(Self::Missing) => Ok(None),
            other => other.map(Some),
        }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transient(text) | Self::Permanent(text) => f.write_str(text),
            Self::Missing => f.write_str("answered \"not found\""),
        }
    }
}

/// What a request is for. Each is given up by itself: a cache that refuses uploads is still read.
#[derive(Clone, Copy)]
pub enum Purpose {
    Read,
    Write,
    Execute,
}

/// What all servers of a build have in common.
#[derive(Default)]
pub struct Totals {
    /// Whether a fault fails the build.
    pub required: bool,
    pub first_fault: OnceLock<String>,
    pub received: AtomicU64,
    pub sent: AtomicU64,
}

/// The retries left for one server, and the purposes for which it has been given up.
pub struct Health {
    pub name: String,
    pub totals: Arc<Totals>,
    given_up: [AtomicBool; 3],
    budget: AtomicI64,
}

impl Health {
    pub fn new(name: String, totals: Arc<Totals>) -> Self {
        Self { name, totals, given_up: Default::default(), budget: PAUSE_BUDGET.into() }
    }

    /// Whether requests for `purpose` are still made. Fails if they are not, but are required.
    pub fn serves(&self, purpose: Purpose) -> Result<bool> {
        check_interrupt()?;
        let gone =
            [Purpose::Read, purpose].iter().any(|&p| self.given_up[p as usize].load(Relaxed));
        if gone { self.fail_if_required().map(|()| false) } else { Ok(true) }
    }

    /// Makes a request. Gives `None` if the server has been given up, now or before.
    pub fn attempt<T>(
        &self,
        purpose: Purpose,
        mut request: impl FnMut() -> Result<T, Fault>,
    ) -> Result<Option<T>> {
        let mut pauses = mlkiln_http::Backoff::default();
        while self.serves(purpose)? {
            let fault = match request() {
                Ok(value) => {
                    self.budget.fetch_min(PAUSE_BUDGET - EARNED, Relaxed);
                    self.budget.fetch_add(EARNED, Relaxed);
                    return Ok(Some(value));
                }
                Err(fault) => fault,
            };
            check_interrupt()?;
            match (&fault, pauses.next()) {
                (Fault::Transient(_), Some(pause))
                    if self.budget.fetch_sub(pause.as_millis() as i64, Relaxed) > 0 =>
                {
                    std::thread::sleep(pause);
                }
                _ => self.give_up(purpose, fault),
            }
        }
        Ok(None)
    }

    pub fn give_up(&self, purpose: Purpose, fault: impl Display) {
        let consequence = match purpose {
            Purpose::Read => "building without it",
            Purpose::Write => "nothing more is uploaded",
            Purpose::Execute => "running commands here instead",
        };
        self.note(fault, consequence);
        self.given_up[purpose as usize].store(true, Relaxed);
    }

    /// Reports a fault that concerns one entry or job, and is no reason to give the server up.
    pub fn complain(&self, fault: impl Display, consequence: &str) -> Result<()> {
        self.note(fault, consequence);
        self.fail_if_required()
    }

    /// Fails if there has been a fault, and none is allowed.
    pub fn fail_if_required(&self) -> Result<()> {
        match self.totals.first_fault.get() {
            Some(fault) if self.totals.required => bail!("{fault}, and the remote is required"),
            _ => Ok(()),
        }
    }

    fn note(&self, fault: impl Display, consequence: &str) {
        let fault = format!("the remote {} {fault}", self.name);
        if self.totals.first_fault.set(fault.clone()).is_ok() && !self.totals.required {
            mlkiln_exec::warn(format_args!("{fault}; {consequence}"));
        } else {
            mlkiln_exec::detail("Remote", fault);
        }
    }
}
