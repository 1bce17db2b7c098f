//! A build in Markdown, for the page of a CI job.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::Size;
use mlkiln_driver::build::Built;
use mlkiln_graph::Status;

use crate::console::{count, plain_text, seconds};
use crate::exit::describe;

/// GitHub refuses a summary above 1 MiB, and nobody reads one near that.
const MAX_TARGETS: usize = 200;
const MAX_FAILURES: usize = 10;
const LOG_LINES: usize = 20;
const MAX_TEXT: usize = 4000;

/// What the table counts for each target.
const COLUMNS: [Status; 5] =
    [Status::Ran, Status::Cached, Status::Downloaded, Status::Failed, Status::Skipped];

/// Appends to `path`, as other steps of the job do. `error` is what ended the build, if no node did.
pub fn append(path: &Path, built: &Built, ok: bool, error: Option<&str>, time: f32) -> Result<()> {
    let done = built.targets.values().filter(|target| target.ok).count();
    let verdict = if ok { "built" } else { "failed, built" };
    let total = count(built.targets.len(), "target");
    let mut page = format!("### mlkiln {verdict} {done} of {total} in {}\n\n", seconds(time));
    page += &error.map(code_block).unwrap_or_default();

    page += "| Target | Result | Ran | Cached | Downloaded | Failed | Skipped |\n|---|---|--:|--:|--:|--:|--:|\n";
    let mut targets: Vec<_> = built.targets.iter().collect();
    targets.sort_by_key(|(_, target)| target.ok);
    for (name, target) in targets.iter().take(MAX_TARGETS) {
        let visits: Vec<_> =
            built.visits.iter().filter(|visit| visit.id.target() == *name).collect();
        let cells = COLUMNS
            .map(|status| visits.iter().filter(|visit| visit.status == status).count().to_string());
        let result = match (target.outputs.first(), &target.error) {
            (Some(output), _) => inline_text(output),
            (_, Some(error)) => format!("**not built**: {}", inline_text(error)),
            _ => if target.ok { "built" } else { "**not built**" }.to_owned(),
        };
        page += &format!("| {} | {result} | {} |\n", inline_text(name), cells.join(" | "));
    }
    if targets.len() > MAX_TARGETS {
        page += &format!("\nAnd {} more.\n", targets.len() - MAX_TARGETS);
    }
    page += "\n";
    if let Some(traffic) = &built.traffic {
        let (down, up) = (Size(traffic.downloaded_bytes), Size(traffic.uploaded_bytes));
        let fault =
            traffic.fault.as_deref().map(|fault| format!(" **Warning**: {}.", inline_text(fault)));
        page += &format!("Downloaded {down}, uploaded {up}.{}\n\n", fault.unwrap_or_default());
    }
    let failures =
        built.visits.iter().filter_map(|visit| Some((&visit.id, visit.failure.as_ref()?)));
    for (id, failure) in failures.take(MAX_FAILURES) {
        page += &format!(
            "**{}**: {}\n\n",
            inline_text(id.as_str()),
            inline_text(&describe(&failure.error))
        );
        if let Some(log) = failure.log.as_ref().and_then(|log| fs_err::read(log).ok()) {
            page += &code_block(&mlkiln_exec::log_excerpt(&plain_text(&log), LOG_LINES));
        }
    }
    Ok(fs_err::File::options().append(true).create(true).open(path)?.write_all(page.as_bytes())?)
}

/// Any text as part of one line, with no markup in force.
fn inline_text(raw: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_control() => " ".to_owned(),
        _ if "\\`*_[]<>|&~$#!@".contains(c) => format!("\\{c}"),
        _ => c.to_string(),
    };
    raw.chars().take(MAX_TEXT).map(escape).collect()
}

/// Any text as a code block. Its fence is longer than any run of backticks in it.
fn code_block(raw: &str) -> String {
    let raw: String = raw.chars().take(MAX_TEXT).collect();
    let fence = "`".repeat(raw.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}\n{raw}\n{fence}\n\n")
}
