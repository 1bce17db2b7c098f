//! The terminal: status lines and bars on standard error, answers on standard output.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anstyle::{AnsiColor, Style};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use mlkiln_cache::Size;
use mlkiln_exec::MeterDisplay;

pub use mlkiln_plan::commands::count;

use crate::cli::Global;
use crate::screen;

const VERB: Style = AnsiColor::Green.on_default().bold();
const QUIET_VERB: Style = Style::new().dimmed();
const WARNING: Style = AnsiColor::Yellow.on_default().bold();
const ERROR: Style = AnsiColor::Red.on_default().bold();

/// How much is printed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    Quiet,
    Normal,
    Verbose,
}

struct Terminal {
    verbosity: Verbosity,
    /// Present when standard error is a terminal that can redraw.
    bars: Option<MultiProgress>,
}

static TERMINAL: OnceLock<Terminal> = OnceLock::new();

static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// The first error in writing an answer.
static ANSWER_ERROR: OnceLock<io::Error> = OnceLock::new();

/// Sets up the terminal, and makes it the console of the other crates. `on_printed` hears what the
/// commands of each node print.
pub fn install(global: &Global, on_printed: fn(&str, &[u8])) {
    match global.color {
        clap::ColorChoice::Auto => anstream::ColorChoice::Auto,
        clap::ColorChoice::Always => anstream::ColorChoice::Always,
        clap::ColorChoice::Never => anstream::ColorChoice::Never,
    }
    .write_global();
    let verbosity = match (global.quiet, global.verbose) {
        (true, _) => Verbosity::Quiet,
        (_, 0) => Verbosity::Normal,
        _ => Verbosity::Verbose,
    };
    let redraws = std::io::stderr().is_terminal() && !ProgressDrawTarget::stderr().is_hidden();
    let bars =
        (redraws && !global.quiet).then(|| MultiProgress::with_draw_target(screen::draw_target()));
    let _ = TERMINAL.set(Terminal { verbosity, bars });
    mlkiln_cache::show_waits_with(|line| mlkiln_exec::status("Waiting", line));
    mlkiln_exec::set_console(Box::new(Console { on_printed }));
}

/// How much the command line asks to be printed.
pub fn verbosity() -> Verbosity {
    TERMINAL.get().map_or(Verbosity::Normal, |terminal| terminal.verbosity)
}

/// A bar that is drawn with `template`, if there is a terminal to draw on.
pub fn bar(template: &str, length: u64) -> Option<ProgressBar> {
    let coloured = anstream::AutoStream::choice(&std::io::stderr()) != anstream::ColorChoice::Never;
    let prefix = if coloured { "{prefix:>12.cyan.bold}" } else { "{prefix:>12}" };
    let style =
        ProgressStyle::with_template(&format!("{prefix} {template}")).ok()?.progress_chars("=> ");
    Some(bars()?.add(ProgressBar::new(length).with_style(style)))
}

/// Prints on standard error, above the bars. A closed pipe is no reason to stop a build.
pub fn raw(text: impl Display) {
    if IS_MUTED.load(Ordering::Relaxed) {
        return;
    }
    let line = format!("{text}\n");
    let print = || drop(anstream::stderr().write_all(line.as_bytes()));
    bars().map_or_else(print, |bars| bars.suspend(print));
}

/// Does `work` without a word on standard error, from any thread.
pub fn muted<T>(work: impl FnOnce() -> T) -> T {
    IS_MUTED.store(true, Ordering::Relaxed);
    let result = work();
    IS_MUTED.store(false, Ordering::Relaxed);
    result
}

/// Prints an error on standard error, however quiet the command is to be.
pub fn error(message: impl Display) {
    raw(format_args!("{ERROR}error{ERROR:#}: {message}"));
}

/// Prints a line of a command's answer on standard output. See [`answer_error`] for failures.
pub fn answer(text: impl Display) {
    if ANSWER_ERROR.get().is_none()
        && let Err(error) = writeln!(anstream::stdout(), "{text}")
    {
        let _ = ANSWER_ERROR.set(error);
    }
}

/// Why the answer did not reach standard output whole. A closed pipe does not count: its reader,
/// such as `head`, has all that it wants.
pub fn answer_error() -> Option<&'static io::Error> {
    ANSWER_ERROR.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
}

/// Prints a command's answer as JSON.
pub fn answer_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    answer(serde_json::to_string_pretty(value)?);
    Ok(())
}

/// What a command printed, as text without colour codes.
pub fn plain_text(printed: &[u8]) -> String {
    anstream::adapter::strip_str(&String::from_utf8_lossy(printed)).to_string()
}

/// The value of a setting, for people: a string has no quotes.
pub fn plain_value(value: Option<&serde_json::Value>) -> String {
    match value {
        Some(serde_json::Value::String(text)) => text.clone(),
        other => other.map_or("(not set)".to_owned(), ToString::to_string),
    }
}

/// A duration for people: `0.31s`, `12.4s`, `3m 07s`, `2h 05m`.
pub fn seconds(time: f32) -> String {
    let whole = time.round() as u64;
    match whole {
        0..10 => format!("{time:.2}s"),
        10..60 => format!("{time:.1}s"),
        60..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        _ => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

fn bars() -> Option<&'static MultiProgress> {
    TERMINAL.get()?.bars.as_ref()
}

/// Shows what the other crates have to say.
struct Console {
    on_printed: fn(&str, &[u8]),
}

impl mlkiln_exec::Console for Console {
    fn status(&self, verb: &str, message: &str) {
        if verbosity() >= Verbosity::Normal {
            raw(format_args!("{VERB}{verb:>12}{VERB:#} {message}"));
        }
    }

    fn detail(&self, verb: &str, message: &str) {
        if verbosity() >= Verbosity::Verbose {
            raw(format_args!("{QUIET_VERB}{verb:>12}{QUIET_VERB:#} {message}"));
        }
    }

    fn warn(&self, message: &str) {
        raw(format_args!("{WARNING}warning{WARNING:#}: {message}"));
    }

    fn printed(&self, node: &str, bytes: &[u8]) {
        (self.on_printed)(node, bytes);
    }

    fn meter(&self, label: &str, total: Option<u64>) -> Box<dyn MeterDisplay> {
        let template = match total {
            Some(_) => "[{bar:25}] {decimal_bytes}/{decimal_total_bytes}, {eta} left: {wide_msg}",
            None => "{decimal_bytes}: {wide_msg}",
        };
        match bar(template, total.unwrap_or_default()) {
            Some(bar) => Box::new(Bar(bar.with_prefix("Transfer").with_message(label.to_owned()))),
            None => Box::new(Lines {
                label: label.to_owned(),
                total,
                state: (0, std::time::Instant::now()).into(),
            }),
        }
    }
}

/// The progress of a transfer, on a terminal.
struct Bar(ProgressBar);

impl MeterDisplay for Bar {
    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// The progress of a transfer, in a log file: a line every few seconds.
struct Lines {
    label: String,
    total: Option<u64>,
    /// The bytes moved so far, and when the last line was printed.
    state: std::sync::Mutex<(u64, std::time::Instant)>,
}

impl MeterDisplay for Lines {
    fn advance(&self, bytes: u64) {
        let Ok(mut state) = self.state.lock() else { return };
        state.0 += bytes;
        if state.1.elapsed().as_secs() >= 5 {
            state.1 = std::time::Instant::now();
            let total = self.total.map(|total| format!(" of {}", Size(total))).unwrap_or_default();
            mlkiln_exec::status(
                "Transfer",
                format_args!("{}: {}{total}", self.label, Size(state.0)),
            );
        }
    }
}
