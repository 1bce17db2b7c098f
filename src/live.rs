//! What the running nodes print, as they print it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::console::{self, Verbosity, plain_text};
use crate::events::{self, Event};

/// Output without a line end is passed on when it has grown to so many bytes.
const LONGEST_LINE: usize = 64 << 10;

/// Where no bar is drawn, a node is first told of after this long. The gaps then double.
const FIRST_NEWS: Duration = Duration::from_secs(2);
const LONGEST_GAP: Duration = Duration::from_secs(60);

/// The running nodes that have printed something, by id.
static TALKERS: Mutex<BTreeMap<String, Talker>> = Mutex::new(BTreeMap::new());

struct Talker {
    /// What it has printed since its last line end.
    unfinished: Vec<u8>,
    /// The last of its finished lines that holds text.
    last_line: Vec<u8>,
    /// The line that [`news`] gave last.
    told: String,
    next_news: Instant,
    gap: Duration,
}

/// Takes the next bytes that the commands of `node` have printed.
pub fn printed(node: &str, bytes: &[u8]) {
    let mut talkers = TALKERS.lock();
    let talker = talkers.entry(node.to_owned()).or_insert_with(|| Talker {
        unfinished: Vec::new(),
        last_line: Vec::new(),
        told: String::new(),
        next_news: Instant::now() + FIRST_NEWS,
        gap: FIRST_NEWS,
    });
    talker.unfinished.extend_from_slice(bytes);
    // A progress bar ends its lines with `\r` alone. One at the very end may be half of `\r\n`.
    let is_end = |(at, byte): &(usize, &u8)| {
        **byte == b'\n' || (**byte == b'\r' && at + 1 < talker.unfinished.len())
    };
    let end = match talker.unfinished.iter().enumerate().rfind(is_end) {
        Some((end, _)) => end + 1,
        None if talker.unfinished.len() > LONGEST_LINE => talker.unfinished.len(),
        None => return,
    };
    let finished: Vec<_> = talker.unfinished.drain(..end).collect();
    if let Some(line) = lines(&finished).next_back() {
        talker.last_line = line.to_vec();
    }
    drop(talkers);
    pass_on(node, &finished);
}

/// Forgets `node`, which has stopped, after passing on what it printed last.
pub fn stopped(node: &str) {
    let talker = TALKERS.lock().remove(node);
    talker.iter().for_each(|talker| pass_on(node, &talker.unfinished));
}

/// The last line that `node` has printed, finished or not.
pub fn last_line(node: &str) -> Option<String> {
    TALKERS.lock().get(node).map(Talker::line).filter(|line| !line.is_empty())
}

/// The nodes that are due to be told of and have printed something new, with their last lines.
pub fn news() -> Vec<(String, String)> {
    let mut news = Vec::new();
    for (node, talker) in TALKERS.lock().iter_mut().filter(|(_, it)| it.next_news <= Instant::now())
    {
        let line = talker.line();
        if line != talker.told {
            talker.told = line.clone();
            talker.gap = LONGEST_GAP.min(talker.gap * 2);
            talker.next_news = Instant::now() + talker.gap;
            news.push((node.clone(), line));
        }
    }
    news
}

impl Talker {
    fn line(&self) -> String {
        visible(lines(&self.unfinished).next_back().unwrap_or(&self.last_line))
    }
}

/// Shows whole lines with `-v`, and makes an event of each.
fn pass_on(node: &str, bytes: &[u8]) {
    let is_verbose = console::verbosity() == Verbosity::Verbose;
    if !is_verbose && !events::are_on() {
        return;
    }
    for line in lines(bytes).map(visible) {
        events::emit(|| Event::NodeOutput { id: node, line: &line });
        if is_verbose {
            console::raw(format_args!("  {node} | {line}"));
        }
    }
}

/// The lines of `bytes` that hold text.
fn lines(bytes: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    bytes.split(|byte| b"\n\r".contains(byte)).filter(|line| !line.trim_ascii().is_empty())
}

/// A line without what could drive a terminal.
fn visible(line: &[u8]) -> String {
    plain_text(line).replace(|c: char| c != '\t' && c.is_control(), "")
}
