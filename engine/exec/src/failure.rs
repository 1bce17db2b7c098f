//! How a command can end.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It exited with this status.
    Exited(i32),
    /// A signal killed it.
    Signalled(i32),
    /// mlkiln killed it because the node's time was up.
    TimedOut,
}

impl Ending {
    /// Whether it exited with status 0.
    pub fn is_success(self) -> bool {
        self == Self::Exited(0)
    }

    /// The signal that ended it, or that a shell reported as 128 plus its number.
    pub fn signal(self) -> Option<i32> {
        match self {
            Self::Signalled(signal) => Some(signal),
            Self::Exited(status @ 129..=159) => Some(status - 128),
            _ => None,
        }
    }

    /// Whether it ended as the kernel ends a process when memory runs out.
    pub fn suggests_no_memory(self) -> bool {
        self.signal() == Some(libc::SIGKILL)
    }
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Exited(status.code().unwrap_or(-1)), Self::Signalled)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |signal| signal_hook::low_level::signal_name(signal).unwrap_or("unnamed");
        match (*self, self.signal()) {
            (Self::Exited(status), None) => write!(f, "exited with status {status}"),
            (Self::Exited(status), Some(signal)) => {
                write!(
                    f,
                    "exited with status {status}, a shell's word for signal {signal} ({})",
                    name(signal)
                )
            }
            (Self::Signalled(signal), _) => {
                write!(f, "was killed by signal {signal} ({})", name(signal))
            }
            (Self::TimedOut, _) => f.write_str("timed out; raise `timeout` if it needs longer"),
        }
    }
}

/// A command of a job did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("`{program}` {ending}")]
pub struct CommandFailed {
    /// The program's name, without its folder.
    pub program: String,
    /// How it ended.
    pub ending: Ending,
}
