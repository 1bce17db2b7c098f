//! A piece of a bridged model: `TARGET/PIECE:mlir` takes it out of its group, so that what follows
//! depends on this piece alone and looks as it does after the Rust front end.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::TreePath;
use mlkiln_graph::{Estimate, Finished, Graph, Input, Node, NodeRef};
use mlkiln_tpu::{Compiler, Deploy, Piece, Weight};

use super::group::{Generated, Module, module_path, weight_path};
use super::survey::Listed;
use crate::assemble::{MLIR, layer_of};
use crate::config_folder::CONFIG_FOLDER;

/// A piece whose module and weights are known once `mlir` has finished.
#[derive(Clone)]
pub struct Pending {
    pub listed: Listed,
    pub mlir: NodeRef,
    link: bool,
}

/// The group that every family makes `piece` in, if it is not one of the family's own.
fn common_group(piece: &str) -> Option<String> {
    match piece {
        "greedy_head" | "sample_head" => Some("sampling".to_owned()),
        "embedding" | "embedding_cache" | "lm_head" => Some("ends".to_owned()),
        "embedding_lora" | "embedding_cache_lora" | "lm_head_lora" => Some("ends".to_owned()),
        _ => layer_of(piece).map(|layer| format!("block_{layer}")),
    }
}

/// The groups among which one makes `piece`.
fn makers(piece: &str, groups: &BTreeMap<String, NodeRef>) -> Vec<NodeRef> {
    if let Some(group) = groups.get(common_group(piece).as_deref().unwrap_or(piece)) {
        return vec![*group];
    }
    let is_own = |name: &str| {
        !["ends", "sampling", CONFIG_FOLDER].contains(&name) && layer_of(name).is_none()
    };
    groups.iter().filter(|(name, _)| is_own(name)).map(|(_, node)| *node).collect()
}

impl Pending {
    /// Adds `TARGET/PIECE:mlir`.
    pub fn add(
        graph: &Graph,
        target: &str,
        listed: &Listed,
        groups: &BTreeMap<String, NodeRef>,
        link: bool,
    ) -> Self {
        let (name, id) = (listed.name.clone(), format!("{target}/{}:mlir", listed.name));
        let makers = makers(&name, groups);
        let mlir = graph.then(id.clone(), makers.clone(), move |graph, done| {
            for &group in &makers {
                if let Some(module) = done.facts::<Generated>(group)?.modules.remove(&name) {
                    return add_mlir(graph, done, &id, group, &name, module);
                }
            }
            let advice = match layer_of(&name) {
                _ if name.starts_with("block_kv_") => "; remove `use_history_kv`",
                Some(_) => "; remove `chunk_length` and `use_history_kv`",
                None if name.ends_with("_lora") => "; remove `lora_max_rank`",
                None => "",
            };
            bail!("upstream's converter cannot make {name} for this family{advice}")
        });
        Self { listed: listed.clone(), mlir, link }
    }

    /// For a decode stage: the piece whose inputs and outputs it must leave where they are.
    pub fn stage_of(&self) -> Option<&str> {
        let is_stage = self.listed.flags.iter().any(|word| word == "--use_io_alone_config");
        Some(self.listed.name.rsplit_once('_').filter(|_| is_stage)?.0)
    }

    /// The piece. `done` must hold [`mlir`](Self::mlir).
    pub fn piece(&self, done: &Finished) -> Result<Piece> {
        let Module { weights, flags } = done.facts(self.mlir)?;
        Ok(Piece {
            name: self.listed.name.clone(),
            mlir: Input::Output(self.mlir, TreePath::new(MLIR)?),
            link: self.link && !weights.is_empty() && self.is_worth_linking(),
            weights: weights.iter().map(Weight::from).collect(),
            deploy: Deploy::from_flags(flags.as_ref().unwrap_or(&self.listed.flags))?,
            io_config: None,
        })
    }

    /// A template takes two compiles, which a tower or a head of its own shape never wins back.
    fn is_worth_linking(&self) -> bool {
        common_group(&self.listed.name).is_some_and(|group| group != "sampling")
    }

    /// Adds `TARGET/PIECE:bmodel`.
    pub fn add_bmodel(
        &self,
        graph: &Graph,
        compiler: &Arc<Compiler>,
        target: &str,
        io_config: Option<NodeRef>,
    ) -> NodeRef {
        let (pending, compiler, target) = (self.clone(), compiler.clone(), target.to_owned());
        graph.then(
            format!("{target}/{}:bmodel", self.listed.name),
            [self.mlir],
            move |graph, done| {
                compiler.add(graph, &target, Piece { io_config, ..pending.piece(done)? })
            },
        )
    }
}

fn add_mlir(
    graph: &Graph,
    done: &Finished,
    id: &str,
    group: NodeRef,
    piece: &str,
    module: Module,
) -> Result<NodeRef> {
    let path = module_path(piece);
    let text = done.content(group, &path)?.clone();
    let mut node = Node::new(id, "llm bridged mlir", crate::logic::BRIDGE)
        .input("the structure of the net", &Input::Output(group, TreePath::new(path)?))
        .setting("flags", module.flags.as_deref().unwrap_or_default().join(" "))
        .estimate(Estimate { seconds: 0.001, ..Estimate::default() });
    for weight in &module.weights {
        node = node.digest(format!("tensor {}", weight.name), Weight::from(weight).digest());
    }
    Ok(graph.add(node, move |run| {
        run.output(MLIR, text.clone())?;
        module
            .weights
            .iter()
            .try_for_each(|weight| run.output(&weight_path(weight), weight.blob))?;
        run.set_facts(&module)
    }))
}
