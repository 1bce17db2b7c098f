//! The nodes of a bridged model that follow from its survey.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::Tree;
use mlkiln_graph::{Graph, Node, NodeRef};
use mlkiln_plan::PROVENANCE;
use mlkiln_tpu::CombineInput;
use serde_json::json;

use super::conversion::Conversion;
use super::piece::Pending;
use super::survey::Survey;
use super::{coverage, group};
use crate::assemble::{Assembly, Member, layer_of};
use crate::config_folder::CONFIG_FOLDER;
use crate::contract::{Contract, Sizes};

/// The nodes that a target's outputs come from.
#[derive(Clone, Copy)]
pub struct Roots {
    /// `TARGET:pieces`, which depends on no piece.
    pub decisions: NodeRef,
    /// The bmodel, the pipeline's tar or the folder of MLIR.
    pub model: NodeRef,
    /// The `config/` folder.
    pub config: NodeRef,
    /// The check that every tensor was read.
    pub coverage: NodeRef,
}

/// Adds the groups, the pieces and all that follows them. `copied_config` holds the checkpoint's own
/// files for `config/`; a GGUF model has none.
pub fn add(
    assembly: &Assembly,
    conversion: &Arc<Conversion>,
    (surveyed, survey): (NodeRef, Survey),
    copied_config: Option<NodeRef>,
) -> Result<Roots> {
    let Assembly { graph, target, options, .. } = *assembly;
    let survey = Arc::new(survey);
    for correction in &survey.corrected {
        mlkiln_exec::status("Correcting", format_args!("{target}: {correction}"));
    }

    let wanted = |name: &str| !options.only_mlir || layer_of(name).is_none_or(|layer| layer == 0);
    let add_group =
        |name: &String| (name.clone(), group::add(graph, target, conversion, &survey, name));
    let groups: BTreeMap<_, _> =
        survey.groups.iter().filter(|name| wanted(name)).map(add_group).collect();
    let pieces = survey.pieces.iter().filter(|piece| wanted(&piece.name));
    let pieces =
        pieces.map(|piece| Pending::add(graph, target, piece, &groups, options.link)).collect();
    let groups: Vec<_> = groups.into_values().collect();

    let contract = contract(assembly, &survey);
    let model = match options.only_mlir {
        true => add_modules(assembly, pieces, contract),
        false => add_bmodels(assembly, pieces, &contract)?,
    };
    let config = add_config_folder(assembly, copied_config, groups.clone())?;
    let decisions = add_decisions(graph, target, surveyed, &survey);
    let allowed = options.allow_unread.clone();
    let coverage = coverage::add(graph, target, conversion.model.clone(), survey, groups, allowed);
    Ok(Roots { decisions, model, config, coverage })
}

/// `TARGET:pieces` makes no file. Its facts tell the manifest what the converter decided.
fn add_decisions(graph: &Graph, target: &str, surveyed: NodeRef, survey: &Survey) -> NodeRef {
    let node = Node::new(format!("{target}:pieces"), "llm pieces", crate::logic::BRIDGE);
    let Survey { converter, quantize, dynamic, corrected, .. } = survey;
    let mut decided = json!({"converter": converter, "quantize": quantize, "dynamic": dynamic});
    if !corrected.is_empty() {
        decided["corrections"] = json!(corrected);
    }
    graph.add(node.facts_of("the survey", surveyed), move |run| {
        run.set_facts(&json!({PROVENANCE: decided}))
    })
}

/// What all families have in common, less what this one is known to do otherwise.
fn contract(assembly: &Assembly, survey: &Survey) -> Contract {
    let Survey { layers, hidden, vocab, .. } = *survey;
    let mut contract =
        Contract::new(assembly.options, Sizes { layers, hidden, vocab, attention: None });
    if survey.own_ends {
        ["embedding", "embedding_cache", "lm_head"].into_iter().for_each(|net| contract.waive(net));
    }
    // A layer of linear attention keeps no history, so it has neither stages nor a net that reads one.
    let lacks = |name: &str| survey.pieces.iter().all(|piece| piece.name != name);
    for layer in (0..layers).filter(|_| assembly.options.chunk_length > 0) {
        if lacks(&format!("block_cache_{layer}_1")) {
            contract.waive(&format!("block_cache_{layer}"));
            contract.waive(&format!("block_kv_{layer}"));
        }
    }
    contract
}

fn add_bmodels(assembly: &Assembly, pieces: Vec<Pending>, contract: &Contract) -> Result<NodeRef> {
    let mut parts = Vec::new();
    let mut nodes = HashMap::new();
    for pending in &pieces {
        let first_stage = |name| nodes.get(name).copied().context("a decode stage has no block");
        let io_config = pending.stage_of().map(first_stage).transpose()?;
        let node =
            pending.add_bmodel(assembly.graph, assembly.compiler, assembly.target, io_config);
        nodes.insert(&*pending.listed.name, node);
        parts.push(CombineInput {
            name: pending.listed.name.clone(),
            node,
            counts: pending.listed.counts,
        });
    }
    assembly.finish(parts, contract)
}

fn add_modules(assembly: &Assembly, mut pieces: Vec<Pending>, contract: Contract) -> NodeRef {
    pieces.retain(|pending| pending.stage_of().is_none());
    let compiler = assembly.compiler.clone();
    let target = assembly.target.to_owned();
    let options = assembly.options.clone();
    let after = pieces.iter().map(|pending| pending.mlir);
    assembly.graph.then(
        format!("{target}:modules"),
        after.collect::<Vec<_>>(),
        move |graph, done| {
            let member = |pending: &Pending| {
                Ok(Member {
                    piece: pending.piece(done)?,
                    shares_weights: false,
                    stage_of: None,
                    calibrated: None,
                })
            };
            let members = pieces.iter().map(member).collect::<Result<_>>()?;
            Assembly { graph, compiler: &compiler, target: &target, options: &options }
                .add(members, &contract)
        },
    )
}

/// The checkpoint's own files, and those that the groups wrote.
fn add_config_folder(
    assembly: &Assembly,
    copied: Option<NodeRef>,
    groups: Vec<NodeRef>,
) -> Result<NodeRef> {
    let Assembly { graph, target, .. } = *assembly;
    let nodes: Vec<_> = copied.into_iter().chain(groups).collect();
    let (&first, others) = nodes.split_first().context("the converter has no generators")?;
    let others = others.to_vec();
    Ok(graph.view(format!("{target}:config-folder"), first, others, move |done| {
        let mut tree = Tree::new();
        for &node in &nodes {
            let outputs = done.record(node)?.outputs.iter();
            let files = outputs.filter(|(path, _)| path.is_within(CONFIG_FOLDER));
            tree.extend(files.map(|(path, content)| (path.clone(), content.clone())));
        }
        Ok(tree)
    }))
}
