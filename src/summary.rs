//! The end of a build: a table of its targets, and the last line.

use std::time::Instant;

use anyhow::{Result, bail};
use mlkiln_cache::Size;
use mlkiln_driver::build::Built;
use mlkiln_exec::status;
use mlkiln_graph::Status;

use crate::console::{self, count, seconds};
use crate::exit::{self, Shown};
use crate::target_table;

/// Prints the table and the last line, and fails if any target did.
pub fn summarise(built: &Built, began: Instant) -> Result<()> {
    const TALLIES: [(Status, &str); 5] = [
        (Status::Ran, "ran"),
        (Status::Cached, "cached"),
        (Status::Downloaded, "downloaded"),
        (Status::Failed, "failed"),
        (Status::Skipped, "skipped"),
    ];
    let tally = |(status, word)| {
        let number = built.visits.iter().filter(|visit| visit.status == status).count();
        (number > 0 || status == Status::Ran).then(|| format!("{number} {word}"))
    };
    let tallies = TALLIES.into_iter().filter_map(tally).collect::<Vec<_>>().join(", ");
    target_table::print(built);
    if let Some(traffic) = &built.traffic
        && traffic.downloaded_bytes + traffic.uploaded_bytes > 0
    {
        let (down, up) = (Size(traffic.downloaded_bytes), Size(traffic.uploaded_bytes));
        status("Remote", format_args!("{down} downloaded, {up} uploaded"));
    }
    let failed = built.targets.values().filter(|target| !target.ok).count();
    if failed > 0 {
        let time = seconds(began.elapsed().as_secs_f32());
        let total = count(built.targets.len(), "target");
        console::error(format_args!(
            "{failed} of {total} not built after {time} ({tallies}); building again resumes"
        ));
        bail!(Shown(exit::FAILED));
    }
    let time = seconds(began.elapsed().as_secs_f32());
    status("Finished", format_args!("{} in {time} ({tallies})", subject(built)));
    Ok(())
}

/// The main output of the only target, or the number of targets.
fn subject(built: &Built) -> String {
    match built.targets.values().collect::<Vec<_>>()[..] {
        [only] if !only.outputs.is_empty() => only.outputs[0].clone(),
        _ => count(built.targets.len(), "target"),
    }
}
