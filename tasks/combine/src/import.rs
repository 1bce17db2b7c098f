//! The node that stores one input in sections, and tells what it holds.

use anyhow::{Context, Result};
use mlkiln_cache::Content;
use mlkiln_graph::{Finished, Graph, Input, Node, NodeRef};
use mlkiln_tpu::BMODEL;
use mlkiln_tpu::bmodel::{self, Port};
use serde::{Deserialize, Serialize};

/// The facts of an import.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    pub chip: String,
    pub stages: Vec<Stage>,
}

/// A net in one batch size.
#[derive(Serialize, Deserialize)]
pub struct Stage {
    pub net: String,
    /// The first dimension of each input.
    pub batch: Vec<u64>,
    /// The names, types and other dimensions of the inputs and outputs.
    pub ports: String,
}

/// Adds the node `id`, whose output is [`BMODEL`]. Messages call the file `written`.
pub fn add(graph: &Graph, id: String, written: &str, file: Input) -> NodeRef {
    let written = written.to_owned();
    let node = Node::new(id, "bmodel import", crate::logic::IMPORT).input("bmodel", &file);
    graph.add(node, move |run| {
        let stored =
            store(run, &file).with_context(|| format!("cannot read the bmodel `{written}`"))?;
        let model = bmodel::load(run.store(), &stored)?;
        let describe = |port: &Port| {
            format!(
                "{} {} {:?};",
                port.name,
                port.data_type,
                port.shape.get(1..).unwrap_or_default()
            )
        };
        let mut stages = Vec::new();
        for net in model.nets() {
            stages.extend(net.stages.iter().map(|stage| Stage {
                net: net.name.clone(),
                batch: stage.inputs.iter().filter_map(|port| port.shape.first().copied()).collect(),
                ports: stage.inputs.iter().chain(&stage.outputs).map(describe).collect(),
            }));
        }
        run.set_facts(&Contents { chip: model.chip().to_string(), stages })?;
        run.output(BMODEL, stored)
    })
}

/// The bmodel in sections. One that mlkiln has built is stored so already.
fn store(done: &Finished, file: &Input) -> Result<Content> {
    let store = done.store();
    let content = match file {
        Input::Source(source) => return bmodel::import(store, &source.path()?),
        Input::Output(node, path) => done.content(*node, path.as_str())?,
    };
    if content.sections.len() > 1 && bmodel::load(store, content).is_ok() {
        return Ok(content.clone());
    }
    let copy = store.scratch().fresh_path();
    store.write_file(content, &copy)?;
    let stored = bmodel::import(store, &copy);
    fs_err::remove_file(&copy)?;
    stored
}
