//! `mlkiln check`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use mlkiln_driver::inspection::Inspection;
use serde::Serialize;

use crate::console::{answer, answer_json, count};

#[derive(Args)]
pub struct Arguments {
    /// A folder that a build delivered, or a copy of one
    folder: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Answer<'a> {
    ok: bool,
    #[serde(flatten)]
    inspection: &'a Inspection,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let inspection = &Inspection::of(&arguments.folder)?;
    let folder = arguments.folder.display();
    let ok = inspection.is_whole();
    if arguments.json {
        answer_json(&Answer { ok, inspection })?;
    } else if ok {
        answer(format_args!("{folder} is whole: {}", count(inspection.listed, "file")));
    } else {
        let Inspection { missing, changed, extra, .. } = inspection;
        for (fault, paths) in [("missing", missing), ("changed", changed), ("extra", extra)] {
            paths
                .iter()
                .for_each(|path| answer(format_args!("{fault:>7}  {}", path.escape_debug())));
        }
    }
    ensure!(ok, "{folder} is not what was delivered; copy it or build it again");
    Ok(())
}
