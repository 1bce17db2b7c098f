//! `TARGET/GROUP:convert`: one run of one of a converter's generators.
//!
//! A group is keyed on every flag, on config.json, and on the tensors that were read for it. A change
//! that leaves its modules and weights as they were goes no further than the group.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fs_err as fs;
use mlkiln_cache::Content;
use mlkiln_graph::{Estimate, Graph, NodeRef, Run};
use mlkiln_tpu::{StoredWeight, import_npz};
use serde::{Deserialize, Serialize};

use super::conversion::{Conversion, note_reads};
use super::survey::Survey;
use crate::config_folder::CONFIG_FOLDER;

/// Roughly what a generator takes for each byte of the checkpoint that it converts.
pub const SECONDS_PER_BYTE: f32 = 1e-8;

/// The facts of a group.
#[derive(Serialize, Deserialize)]
pub struct Generated {
    /// What each piece needs besides its MLIR, which is the output [`module_path`].
    pub modules: BTreeMap<String, Module>,
    /// The tensors whose values the generator read.
    pub reads: Vec<String>,
}

/// What a piece needs besides its MLIR.
#[derive(Clone, Serialize, Deserialize)]
pub struct Module {
    /// The piece's weights. Each is also the output [`weight_path`].
    pub weights: Vec<StoredWeight>,
    /// The piece's flags for `model_deploy.py`, if they may not be the survey's.
    pub flags: Option<Vec<String>>,
}

/// What Python answers to a request for a group.
#[derive(Deserialize)]
struct Answer {
    /// The `.npz` of each piece.
    modules: BTreeMap<String, Option<PathBuf>>,
    flags: HashMap<String, Vec<String>>,
    reads: Vec<String>,
}

/// The path of a piece's MLIR among a group's outputs.
pub fn module_path(piece: &str) -> String {
    format!("{piece}.mlir")
}

/// The path of a weight among a node's outputs.
pub fn weight_path(weight: &StoredWeight) -> String {
    format!("weights/{}", weight.blob.digest)
}

/// Adds the node of `group`.
pub fn add(
    graph: &Graph,
    target: &str,
    conversion: &Arc<Conversion>,
    survey: &Arc<Survey>,
    group: &str,
) -> NodeRef {
    let node = conversion
        .node(format!("{target}/{group}:convert"), "llm bridge")
        .setting("group", group)
        .estimate(estimate(conversion, survey, group));
    let conversion = conversion.clone();
    let survey = survey.clone();
    let group = group.to_owned();
    graph.add(node, move |run| {
        // What was read while the converter was set up can reach every generator.
        note_reads(run, &survey.reads)?;
        generate(run, &conversion, &group)
    })
}

/// A generator holds its tensors in float32 a few times over, and writes them once.
fn estimate(conversion: &Conversion, survey: &Survey, group: &str) -> Estimate {
    let bytes = match group {
        "ends" => 4 * survey.vocab * survey.hidden,
        "sampling" | CONFIG_FOLDER => 0,
        _ => conversion.model.size() / survey.layers.max(1),
    };
    Estimate {
        seconds: 0.2 + bytes as f32 * SECONDS_PER_BYTE,
        memory: (100 << 20) + 6 * bytes,
        disk: 3 * bytes,
    }
}

fn generate(run: &mut Run, conversion: &Conversion, group: &str) -> Result<()> {
    let reply = conversion.ask(Some(group), run.deadline())?;
    run.log(reply.log())?;
    let mut answer: Answer = reply.result()?;
    note_reads(run, &answer.reads)?;

    let mut modules = BTreeMap::new();
    let mut archives = HashMap::new();
    for (piece, archive) in answer.modules {
        let text = fs::read_to_string(reply.folder.0.join(format!("pieces/{piece}/{piece}.mlir")))?;
        let mut weights = Vec::new();
        if let Some(archive) = archive {
            if !archives.contains_key(&archive) {
                archives.insert(archive.clone(), import_npz(run.store(), &archive)?);
            }
            let quoted: HashSet<_> = text.split('"').collect();
            weights
                .extend(archives[&archive].iter().filter(|w| quoted.contains(&*w.name)).cloned());
        }
        weights.iter().try_for_each(|weight| run.output(&weight_path(weight), weight.blob))?;
        run.output_bytes(&module_path(&piece), text)?;
        let flags = answer.flags.remove(&piece);
        modules.insert(piece, Module { weights, flags });
    }
    keep_config(run, &reply.folder.0.join(CONFIG_FOLDER))?;
    run.set_facts(&Generated { modules, reads: answer.reads })
}

/// Keeps what the generator wrote for the runtime, such as `embedding.bin`.
fn keep_config(run: &mut Run, folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.to_str().context("the converter wrote a file whose name is not UTF-8")?;
        if entry.file_type()?.is_dir() {
            bail!(
                "the converter wrote the folder {CONFIG_FOLDER}/{name}, where files are expected"
            );
        }
        // The converter has the caller's umask, which must not decide who can read the file.
        let content = Content { private: false, ..run.store().put_file(&entry.path())? };
        run.output(&format!("{CONFIG_FOLDER}/{name}"), content)?;
    }
    Ok(())
}
