//! The few lines of a failed command's log that say why it failed.
//!
//! The end of a log is often the bottom of a stack trace, or `make` reporting that something below
//! it failed. The patterns here are those of LLVM and MLIR, glibc, libstdc++, gcc, Python and Rust.

/// How many lines before the cause are shown, since tools often explain before they abort.
const LINES_BEFORE: usize = 3;

/// Stands for lines that are left out.
const GAP: &str = "...";

/// What a program prints when it ends itself.
const ABORTS: [&str; 8] = [
    ": Assertion `",
    "UNREACHABLE executed",
    "LLVM ERROR:",
    "terminate called",
    " panicked at ",
    "Fatal Python error:",
    "ASSERT ",
    "PLEASE submit a bug report",
];

/// What compilers and linkers print about a mistake in their input.
const DIAGNOSTICS: [&str; 4] =
    [": error: ", ": fatal error: ", ": internal compiler error: ", ": undefined reference to "];

/// At most `lines` lines of `log`: those around the cause of a failure, or else the last ones.
///
/// Empty lines and the frames of native stack traces are left out. A line `...` marks where the
/// log goes on after the cause. `log` should be free of colour codes.
pub fn log_excerpt(log: &str, lines: usize) -> String {
    let all = log.lines().filter_map(last_overwrite);
    let mut shown: Vec<_> = all.clone().filter(|line| !is_stack_frame(line)).collect();
    if shown.is_empty() {
        shown = all.collect();
    }
    let tail = shown.len().saturating_sub(lines);
    let start = find_cause(&shown).map_or(tail, |cause| {
        // The cause, one line after it and the gap must fit.
        cause.saturating_sub(LINES_BEFORE.min(lines.saturating_sub(3))).min(tail)
    });
    let mut excerpt = shown[start..].to_vec();
    excerpt.truncate(lines);
    if start < tail && lines > 2 {
        // The last line stays too: the cause may be an error that a script caught and survived.
        let end: &[&str] = if lines > 2 * LINES_BEFORE { &shown[shown.len() - 1..] } else { &[] };
        excerpt.truncate(lines - 1 - end.len());
        excerpt.push(GAP);
        excerpt.extend(end);
    }
    excerpt.join("\n")
}

/// What a terminal would be left showing of a line that a progress bar rewrote. `None` if nothing.
fn last_overwrite(line: &str) -> Option<&str> {
    line.rsplit('\r').find(|text| !text.trim().is_empty())
}

/// The index of the line that best explains the failure.
///
/// A native tool's first complaint is the cause of its later ones, and of the exception in any
/// script that called it.
fn find_cause(lines: &[&str]) -> Option<usize> {
    let complains = |line: &&str| {
        line.starts_with("error: ")
            || line.starts_with("error[")
            || ABORTS.iter().chain(&DIAGNOSTICS).any(|pattern| line.contains(pattern))
    };
    lines.iter().position(complains).or_else(|| find_python_exception(lines))
}

/// The line that names the exception from which the last chain of tracebacks started.
fn find_python_exception(lines: &[&str]) -> Option<usize> {
    let mut cause = None;
    let mut in_traceback = false;
    let mut follows_from_cause = false;
    for (index, line) in lines.iter().enumerate() {
        if line.starts_with("Traceback (most recent call last):") {
            let before = index.checked_sub(1).map_or("", |before| lines[before]);
            // Python survives an exception in a destructor or an exit handler.
            in_traceback = !before.starts_with("Exception ignored");
            follows_from_cause = before.starts_with("The above exception was the direct cause")
                || before.starts_with("During handling of the above exception");
        } else if in_traceback && !line.starts_with(' ') {
            in_traceback = false;
            // A script that fails because its child did says less than the child.
            let only_passes_on = follows_from_cause || line.contains("CalledProcessError");
            cause = cause.filter(|_| only_passes_on).or(Some(index));
        }
    }
    cause
}

/// Whether `line` is a frame as LLVM (`#3 0x7f…`) or glibc (`lib.so(f+0x1)[0x7f…]`) prints it.
fn is_stack_frame(line: &str) -> bool {
    let mut words = line.split_whitespace();
    let is_numbered = |word: &str| word.strip_prefix('#').is_some_and(|n| n.parse::<u32>().is_ok());
    let is_llvm = words.next().is_some_and(is_numbered)
        && words.next().is_some_and(|address| address.starts_with("0x"));
    is_llvm || (line.contains(")[0x") && line.ends_with(']'))
}
