//! How any crate tells the person something, without knowing what the terminal looks like.

use std::fmt::Display;
use std::sync::OnceLock;

static CONSOLE: OnceLock<Box<dyn Console>> = OnceLock::new();

/// Shows messages. Until one is set, warnings go to standard error and the rest is dropped.
pub trait Console: Send + Sync {
    /// A line in cargo's style: a verb such as "Downloading", then the message.
    fn status(&self, verb: &str, message: &str);
    /// A line that is shown only with `-v`.
    fn detail(&self, verb: &str, message: &str);
    /// Something that the person should know even with `-q`.
    fn warn(&self, message: &str);
    /// The commands of `node` have printed `bytes`, in which secrets are masked.
    fn printed(&self, node: &str, bytes: &[u8]);
    /// Starts showing a transfer of `total` bytes.
    fn meter(&self, label: &str, total: Option<u64>) -> Box<dyn MeterDisplay>;
}

/// A transfer on the screen. Dropping it ends the display.
pub trait MeterDisplay: Send + Sync {
    /// Counts `bytes` more as done.
    fn advance(&self, bytes: u64);
}

/// Chooses the process's console. Only the first call has an effect.
pub fn set_console(console: Box<dyn Console>) {
    let _ = CONSOLE.set(console);
}

/// Shows a line in cargo's style: a verb such as "Downloading", then the message.
pub fn status(verb: &str, message: impl Display) {
    if let Some(console) = CONSOLE.get() {
        console.status(verb, &message.to_string());
    }
}

/// Shows a status line, but only with `-v`.
pub fn detail(verb: &str, message: impl Display) {
    if let Some(console) = CONSOLE.get() {
        console.detail(verb, &message.to_string());
    }
}

/// Shows a warning, even with `-q`.
pub fn warn(message: impl Display) {
    match CONSOLE.get() {
        Some(console) => console.warn(&message.to_string()),
        None => eprintln!("warning: {message}"),
    }
}

/// Tells the console what the commands of `node` have just printed.
pub(crate) fn printed(node: &str, bytes: &[u8]) {
    if let Some(console) = CONSOLE.get().filter(|_| !bytes.is_empty()) {
        console.printed(node, bytes);
    }
}

/// The progress of a transfer, shown until dropped.
pub struct Meter(Option<Box<dyn MeterDisplay>>);

impl Meter {
    /// Starts showing `label`.
    pub fn new(label: &str, total: Option<u64>) -> Self {
        Self(CONSOLE.get().map(|console| console.meter(label, total)))
    }

    /// Counts `bytes` more as done.
    pub fn advance(&self, bytes: u64) {
        if let Some(display) = &self.0 {
            display.advance(bytes);
        }
    }
}
