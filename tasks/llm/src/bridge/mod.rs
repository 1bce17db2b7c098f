//! The bridge: upstream's own converters as a front end, for all that the Rust one does not know.
//!
//! ```text
//! survey (while planning) -> GROUP:convert -> PIECE:mlir -> PIECE:bmodel -> TARGET:combine
//! ```
//!
//! Python starts only if a survey or a group is not in the cache. Weights that a converter wrote are
//! stored, unlike those of the Rust front end, because making them again needs Python.

mod coverage;
mod group;
mod model;
mod piece;
mod server;
mod survey;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use mlkiln_cache::{Store, Tree};
use mlkiln_graph::NodeRef;
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_tpu::Part;

use self::model::Model;
use self::piece::Pending;
use self::server::{Reply, Request, Server};
use self::survey::Survey;
use crate::assemble::{Assembly, Member, layer_of, main_output};
use crate::checkpoint::Checkpoint;
use crate::config_folder::{CONFIG_FOLDER, add_config};
use crate::contract::{Contract, Sizes};
use crate::location::Location;

/// A model with the command line that converts it.
struct Conversion {
    server: Arc<Server>,
    store: Store,
    model: Arc<Model>,
    flags: Vec<String>,
    trust_remote_code: bool,
}

impl Conversion {
    fn ask(&self, group: Option<&str>, deadline: Option<Instant>) -> Result<Reply> {
        let arguments = [self.model.arguments(&self.store)?, self.flags.clone()].concat();
        let trust_remote_code = self.trust_remote_code;
        self.server.ask(&Request { arguments: &arguments, trust_remote_code, group, deadline })
    }
}

/// Plans a target. `checkpoint` is none for a GGUF file.
pub fn plan(
    planner: &Planner,
    settings: &Settings,
    assembly: &Assembly,
    location: &Location,
    checkpoint: Option<&Checkpoint>,
) -> Result<Planned> {
    let Assembly { graph, target, options, .. } = *assembly;
    let model = match (checkpoint, location) {
        (None, Location::Gguf(path)) => Model::of_gguf(planner, settings, options, path)?,
        _ => {
            let checkpoint = checkpoint.context("a folder is a checkpoint")?;
            Model::of_checkpoint(planner, location, checkpoint, options.trust_remote_code)?
        }
    };
    let server = planner.shared("", || {
        let python = mlkiln_toolchain::python(planner, &mlkiln_toolchain::UPSTREAM)?;
        Ok(Server::new(python, assembly.compiler.tool().clone(), planner.store().clone()))
    })?;
    let conversion = Arc::new(Conversion {
        server,
        store: planner.store().clone(),
        model: Arc::new(model),
        flags: survey::flags(options),
        trust_remote_code: options.trust_remote_code,
    });
    let survey = Arc::new(conversion.survey(settings)?);
    survey.check_flags(settings)?;
    if let Some(asked) = options.quantize.filter(|asked| asked.to_string() != survey.quantize) {
        mlkiln_exec::warn(format_args!(
            "{target}: the checkpoint is already quantised, so it is built as {}, not {asked}",
            survey.quantize
        ));
    }
    for correction in &survey.corrected {
        mlkiln_exec::status("Correcting", format_args!("{target}: {correction}"));
    }

    let wanted = |name: &str| !options.only_mlir || layer_of(name).is_none_or(|layer| layer == 0);
    let add_group =
        |name: &String| (name.clone(), group::add(graph, target, &conversion, &survey, name));
    let groups: BTreeMap<_, _> =
        survey.groups.iter().filter(|name| wanted(name)).map(add_group).collect();
    let pieces = survey.pieces.iter().filter(|piece| wanted(&piece.name));
    let pieces =
        pieces.map(|piece| Pending::add(graph, target, piece, &groups, options.link)).collect();
    let groups: Vec<_> = groups.into_values().collect();

    let contract = contract(assembly, &survey);
    let root = match options.only_mlir {
        true => add_modules(assembly, pieces, contract),
        false => add_bmodels(assembly, pieces, &contract)?,
    };
    let (to, from) = main_output(target, options);
    let mut planned = Planned::new()
        .add(&to, root, from)?
        .add(
            CONFIG_FOLDER,
            add_config_folder(assembly, checkpoint, groups.clone())?,
            CONFIG_FOLDER,
        )?
        .provenance("converter", survey.converter.clone())
        .provenance("quantize", survey.quantize.clone())
        .provenance("dynamic", survey.dynamic);
    if !survey.corrected.is_empty() {
        planned = planned.provenance("corrections", survey.corrected.clone());
    }
    if !options.only_mlir {
        let (model, allowed) = (conversion.model.clone(), options.allow_unread.clone());
        planned = planned.after(coverage::add(graph, target, model, survey, groups, allowed));
    }
    Ok(planned)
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
    let (mut parts, mut nodes) = (Vec::new(), HashMap::new());
    for pending in &pieces {
        let first_stage = |name| nodes.get(name).copied().context("a decode stage has no block");
        let io_config = pending.stage_of().map(first_stage).transpose()?;
        let node =
            pending.add_bmodel(assembly.graph, assembly.compiler, assembly.target, io_config);
        nodes.insert(&*pending.listed.name, node);
        parts.push(Part { name: pending.listed.name.clone(), node, counts: pending.listed.counts });
    }
    assembly.finish(parts, contract)
}

fn add_modules(assembly: &Assembly, mut pieces: Vec<Pending>, contract: Contract) -> NodeRef {
    pieces.retain(|pending| pending.stage_of().is_none());
    let (compiler, target) = (assembly.compiler.clone(), assembly.target.to_owned());
    let (options, after) = (assembly.options.clone(), pieces.iter().map(|pending| pending.mlir));
    assembly.graph.then(
        format!("{target}:modules"),
        after.collect::<Vec<_>>(),
        move |graph, done| {
            let member = |pending: &Pending| {
                Ok(Member { piece: pending.piece(done)?, shares_weights: false, stage_of: None })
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
    checkpoint: Option<&Checkpoint>,
    groups: Vec<NodeRef>,
) -> Result<NodeRef> {
    let Assembly { graph, target, .. } = *assembly;
    let copied = checkpoint.map(|checkpoint| add_config(graph, target, checkpoint, None));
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
