//! A build in Markdown, for the page of a CI job.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use mlkiln_cache::Size;
use mlkiln_driver::build::Built;
use mlkiln_graph::Status;
use mlkiln_plan::figures::{ESTIMATE, EVAL, FIELDS, Field};
use serde_json::{Map, Value};

use crate::console::{answer, count, plain_text, seconds};
use crate::exit::describe;
use crate::markdown::{code_block, inline_text};
use crate::report::{TargetEntry, is_dash};

/// GitHub refuses a summary above 1 MiB, and nobody reads one near that.
const MAX_TARGETS: usize = 200;
const MAX_FAILURES: usize = 10;
const LOG_LINES: usize = 20;
const MAX_FILES: usize = 500;

/// What the table counts for each target.
const COLUMNS: [Status; 5] =
    [Status::Ran, Status::Cached, Status::Downloaded, Status::Failed, Status::Skipped];

/// Appends `page` to `path`, as other steps of the job do. `-` is standard output.
pub fn append(path: &Path, page: &str) -> Result<()> {
    if is_dash(path) {
        answer(page.trim_end());
        return Ok(());
    }
    Ok(fs_err::File::options().append(true).create(true).open(path)?.write_all(page.as_bytes())?)
}

/// The page of a build. `error` is what ended the build, if no node did.
pub fn of_build(built: &Built, ok: bool, error: Option<&str>, time: f32) -> String {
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
            // A node's failure is shown below the table.
            (_, Some(error)) if visits.is_empty() => {
                format!("**not built**: {}", inline_text(error))
            }
            _ => if target.ok { "built" } else { "**not built**" }.to_owned(),
        };
        page += &format!("| {} | {result} | {} |\n", inline_text(name), cells.join(" | "));
    }
    if targets.len() > MAX_TARGETS {
        page += &format!("\nAnd {} more.\n", targets.len() - MAX_TARGETS);
    }
    page += "\n";
    page += &figures_table(built);
    page += &files_table(built);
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
    page
}

/// The value of `field` among a target's `findings`, in the reader's words.
pub fn figure(findings: &Map<String, Value>, field: &Field) -> Option<String> {
    let value =
        [EVAL, ESTIMATE].iter().find_map(|entry| findings.get(*entry)?[field.name].as_f64());
    value.map(field.show)
}

/// The figures of `eval` and `estimate`, with a row for each target that has any.
fn figures_table(built: &Built) -> String {
    let has =
        |field: &&Field| built.targets.values().any(|it| figure(&it.findings, field).is_some());
    let fields: Vec<_> = FIELDS.iter().filter(has).collect();
    if fields.is_empty() {
        return String::new();
    }
    let headings: Vec<_> = fields.iter().map(|field| field.heading).collect();
    let rule = "--:|".repeat(fields.len());
    let mut table = format!("| Target | {} |\n|---|{rule}\n", headings.join(" | "));
    let rows = built.targets.iter().filter_map(|(name, target)| {
        let cells: Vec<_> = fields
            .iter()
            .map(|field| figure(&target.findings, field).unwrap_or_default())
            .collect();
        let row = format!("| {} | {} |\n", inline_text(name), cells.join(" | "));
        cells.iter().any(|cell| !cell.is_empty()).then_some(row)
    });
    table.extend(rows.take(MAX_TARGETS));
    table + "\n"
}

/// The size and digest of each output, folded away.
fn files_table(built: &Built) -> String {
    let total: usize = built.targets.values().map(|target| target.outputs.len()).sum();
    if total == 0 {
        return String::new();
    }
    let mut table = format!(
        "<details><summary>{}</summary>\n\n| File | Bytes | BLAKE3 |\n|---|--:|---|\n",
        count(total, "output")
    );
    let files = built.targets.values().flat_map(|target| TargetEntry::of(built, target).files);
    for (path, file) in files.take(MAX_FILES) {
        table += &format!("| {} | {} | `{}` |\n", inline_text(path), file.size, file.blake3);
    }
    if total > MAX_FILES {
        table += &format!("\nAnd {} more; the report has all.\n", total - MAX_FILES);
    }
    table + "\n</details>\n\n"
}
