//! `TARGET/GROUP:convert`: one run of one of a converter's generators.
//!
//! It is keyed on the tensors and on the attributes of the converter that it really read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fs_err as fs;
use mlkiln_cache::{Blob, Digest, Fetch, Source, Store};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef, Run};
use mlkiln_tpu::{StoredWeight, import_npz};
use serde::{Deserialize, Serialize};

use super::Conversion;
use super::server::Server;
use super::survey::Survey;
use crate::config_folder::CONFIG_FOLDER;

const TENSOR: &str = "tensor ";
const STATE: &str = "the converter's ";

/// The facts of a group.
#[derive(Serialize, Deserialize)]
pub struct Generated {
    /// By piece. The module itself is the output [`module_path`].
    pub modules: BTreeMap<String, Module>,
    /// The tensors whose values it read.
    pub reads: Vec<String>,
}

/// What a piece needs besides its MLIR.
#[derive(Clone, Serialize, Deserialize)]
pub struct Module {
    /// Each is also the output [`weight_path`].
    pub weights: Vec<StoredWeight>,
    /// Its flags for `model_deploy.py`, if they may not be the survey's.
    pub flags: Option<Vec<String>>,
}

/// The driver's answer.
#[derive(Deserialize)]
struct Answer {
    /// The `.npz` of each piece.
    modules: BTreeMap<String, Option<PathBuf>>,
    flags: HashMap<String, Vec<String>>,
    reads: Vec<String>,
    state: Vec<String>,
}

pub fn module_path(piece: &str) -> String {
    format!("{piece}.mlir")
}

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
    let model = &conversion.model;
    let mut node = Node::new(format!("{target}/{group}:convert"), "llm bridge", crate::logic::ALL)
        .setting("converter", &survey.converter)
        .setting("group", group)
        .setting("trust_remote_code", conversion.trust_remote_code)
        .digest("mlkiln's driver", Server::driver())
        .digest("the names and shapes of the tensors", model.shapes)
        .estimate(estimate(conversion, survey, group));
    node = conversion.server.tools().into_iter().fold(node, Node::tool);
    node = model.layout.iter().fold(node, |node, (label, file)| node.source(&**label, file));
    let (model, known, store) = (model.clone(), survey.clone(), conversion.store.clone());
    node = node.discovers(move |label| {
        Ok(match label.strip_prefix(TENSOR) {
            Some(name) => model.tensors.get(name).cloned(),
            None => label
                .strip_prefix(STATE)
                .and_then(|name| known.state.get(name))
                .map(|text| Fingerprint(store.clone(), text.clone()).into_source()),
        })
    });
    let (conversion, group) = (conversion.clone(), group.to_owned());
    graph.add(node, move |run| generate(run, &conversion, &group))
}

/// An attribute's fingerprint as an input. It becomes a file only if a run has to be checked against it.
struct Fingerprint(Store, String);

impl Fingerprint {
    fn into_source(self) -> Source {
        let blob = Blob { digest: Digest::of(&self.1), size: self.1.len() as u64 };
        Source::pinned(Arc::new(self), 0, blob)
    }
}

impl Fetch for Fingerprint {
    fn fetch(&self) -> Result<PathBuf> {
        let path = self.0.scratch().path().join(format!("fingerprint-{}", Digest::of(&self.1)));
        if !path.exists() {
            let new = self.0.scratch().fresh_path();
            fs::write(&new, &self.1)?;
            fs::rename(new, &path)?;
        }
        Ok(path)
    }
}

/// A generator holds its tensors in float32 a few times over, and writes them once.
fn estimate(conversion: &Conversion, survey: &Survey, group: &str) -> Estimate {
    let tensors = conversion.model.tensors.values().map(Source::size);
    let pickles = conversion.model.layout.values().map(Source::size);
    let bytes = match group {
        "ends" => 4 * survey.vocab * survey.hidden,
        "sampling" | CONFIG_FOLDER => 0,
        _ => tensors.chain(pickles).sum::<u64>() / survey.layers.max(1),
    };
    Estimate {
        seconds: 0.2 + bytes as f32 * 1e-8,
        memory: (100 << 20) + 6 * bytes,
        disk: 3 * bytes,
    }
}

fn generate(run: &mut Run, conversion: &Conversion, group: &str) -> Result<()> {
    let reply = conversion.ask(Some(group), run.deadline())?;
    run.log(reply.log())?;
    let mut answer: Answer = reply.result()?;
    for name in &answer.reads {
        run.depend_on(&format!("{TENSOR}{name}"))?;
    }
    for name in &answer.state {
        run.depend_on(&format!("{STATE}{name}"))?;
    }

    let (mut modules, mut archives) = (BTreeMap::new(), HashMap::new());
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
        let content = run.store().put_file(&entry.path())?;
        run.output(&format!("{CONFIG_FOLDER}/{name}"), content)?;
    }
    Ok(())
}
