//! The cache of kernels that one compile gets in its folder, in the compiler's own layout.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_exec::{Job, Staged, Text};
use serde::Deserialize;

use super::request::{Answer, DOES_NOT_FIT};
use crate::paths::file;

const FOLDER: &str = "ppl";
/// The compiler's list of entries, each with the status of its build.
const INDEX: &str = "ppl/flag.txt";

/// Points a compile at its private cache, and replaces the script that would build a kernel by one
/// that only notes the request.
pub(crate) fn set_up(job: &mut Job) -> Result<()> {
    job.input("stand_in/ppl_jit.sh", Staged::Script(include_str!("ppl_jit.sh")))?.output(INDEX)?;
    job.path.insert(0, Text::work() + "/stand_in");
    job.env.insert("MLKILN_JOB".into(), Text::work());
    job.env.insert("PPL_CACHE_PATH".into(), Text::work() + "/" + FOLDER);
    // Above this many entries the compiler would evict some, and still list them.
    job.env.insert("CACHE_ITEMS".into(), u32::MAX.to_string().into());
    Ok(())
}

/// Adds the files of `kernels`, which go by their entries, to a job that was [`set_up`].
pub(crate) fn fill(job: &mut Job, kernels: &BTreeMap<u64, Answer>) -> Result<()> {
    let mut index = String::new();
    for (entry, answer) in kernels {
        match answer {
            Answer::DoesNotFit(status) => index += &format!("{entry} {status}\n"),
            Answer::Built { function, library } => {
                job.input(&format!("{FOLDER}/{entry}/compiled"), Staged::Bytes(Vec::new()))?;
                let path = format!("{FOLDER}/{entry}/lib/lib{function}.so");
                job.input(&path, Staged::Bytes(library.to_vec()))?;
            }
        }
    }
    job.input(INDEX, Staged::Bytes(index.into()))?;
    Ok(())
}

/// One operation in the list that the compiler writes beside a static bmodel.
#[derive(Deserialize)]
struct Operation {
    #[serde(rename = "file-line")]
    line: u64,
    opcode: String,
    #[serde(rename = "tiu_dma_id(before)")]
    before: Vec<u64>,
    #[serde(rename = "tiu_dma_id(after)")]
    after: Vec<u64>,
}

/// Fails if the compile in `folder` exited with 0 although a kernel failed or gave no commands.
pub(crate) fn check_nothing_was_dropped(folder: &Path) -> Result<()> {
    for line in fs_err::read_to_string(folder.join(INDEX))?.lines() {
        let status = line.split_whitespace().nth(1).and_then(|status| status.parse().ok());
        ensure!(
            status.is_some_and(|status| status == 0 || DOES_NOT_FIT.contains(&status)),
            "the compiler went on after a kernel had failed to build (`{line}`), so its bmodel was discarded"
        );
    }
    let Ok(list) = fs_err::read(folder.join(file::OPERATIONS)) else {
        return Ok(());
    };
    let operations: Vec<Operation> =
        serde_json::from_slice(&list).context("cannot read the compiler's list of operations")?;
    // An operation is listed once for each core, and some cores may have nothing to do.
    let works = |line| operations.iter().any(|each| each.line == line && each.before != each.after);
    let dropped =
        operations.iter().find(|each| each.opcode.contains("Attention") && !works(each.line));
    match dropped {
        Some(Operation { opcode, .. }) => {
            bail!(
                "the compiler exited with 0 but generated no commands for {opcode}, so its bmodel was discarded"
            )
        }
        None => Ok(()),
    }
}
