//! Any text inside Markdown, where it stays text.

/// How many characters of one text are kept.
const MAX_TEXT: usize = 4000;

/// Any text as part of one line, with no markup in force.
pub fn inline_text(raw: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_control() => " ".to_owned(),
        _ if "\\`*_[]<>|&~$#!@".contains(c) => format!("\\{c}"),
        _ => c.to_string(),
    };
    raw.chars().take(MAX_TEXT).map(escape).collect()
}

/// Any text as a code block. Its fence is longer than any run of backticks in it.
pub fn code_block(raw: &str) -> String {
    let raw: String = raw.chars().take(MAX_TEXT).collect();
    let fence = "`".repeat(raw.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{raw}\n{fence}\n\n")
}
