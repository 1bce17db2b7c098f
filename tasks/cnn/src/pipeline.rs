//! Joins the nodes of a target.

use std::collections::BTreeMap;

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_tpu::device::{MemoryLimit, footprint};
use mlkiln_tpu::{BMODEL, CombineInput, combine};

use crate::calibrate::calibrate;
use crate::deploy::Recipe;
use crate::idle::warn_of_idle_settings;
use crate::measure::{Subject, evaluate};
use crate::misfits::warn_of_unused_preprocessing;
use crate::scripts::Scripts;
use crate::search::Search;
use crate::target::{Target, Thresholds};
use crate::transformed::{CALIBRATION_TABLE, QUANTIZE_TABLE, Transformed};

const INT8_ADVICE: &str = "`mixed_precision = true` raises the layers that int8 hurts";
const ADVICE: &str = "use a finer format as `quantize`, or lower the limit";
const MEMORY_ADVICE: &str = "use a smaller format as `quantize`, or smaller inputs or batches";

/// A target's nodes up to its compiled model.
pub struct Pipeline {
    target: Target,
    /// The model in each batch size, the smallest first. That one is measured.
    pub stages: Vec<Stage>,
    /// The node whose output has all stages.
    pub compiled: NodeRef,
    /// The tables that were worked out, by file name.
    tables: Vec<(&'static str, NodeRef)>,
}

/// The model in one batch size.
pub struct Stage {
    /// What the ids of its nodes start with.
    name: String,
    pub subject: Subject,
    pub deploy: NodeRef,
}

/// What the compiled model is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Delivery,
    /// To look at it. The toolchain's comparison would stop an int8 model that is worth a look.
    Inspection,
}

pub fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let graph = planner.graph();
    let Pipeline { target, stages, compiled, tables } =
        Pipeline::add(planner, settings, Purpose::Delivery)?;
    warn_of_idle_settings(planner, settings);
    warn_of_unused_preprocessing(settings, &target.examples);

    let Stage { subject, deploy, .. } = &stages[0];
    let mut planned = Planned::new()
        .add(&format!("{name}.{}", target.chip.extension), compiled, &subject.recipe.output())?
        .provenance("toolchain", format!("tpu_mlir {}", subject.scripts.version));
    for (file, node) in tables {
        planned = planned.add(file, node, file)?;
    }
    if let Some(limit) = MemoryLimit::read(settings)? {
        planned = planned
            .after(limit.hold(graph, format!("{name}:memory"), compiled, MEMORY_ADVICE)?)
            .after(footprint(graph, format!("{name}:estimate"), compiled, BMODEL)?);
    }
    let mut gate = None;
    if let Some((evaluation, limits)) = target.gate {
        let measured = evaluate(graph, name, subject, *deploy, &evaluation)?;
        let can_mix = subject.recipe.calibration.is_some() && !target.mixes_precision;
        let advice = if can_mix { INT8_ADVICE } else { ADVICE };
        gate = Some(mlkiln_samples::gate(graph, name, measured, limits, advice));
    }
    for Stage { name, subject, deploy } in &stages {
        if let Some(check) = &target.check {
            let id = format!("{name}:check");
            planned = planned.after(check.of_compiled(graph, id, subject, *deploy, gate)?);
        }
    }
    Ok(gate.into_iter().fold(planned, Planned::after))
}

impl Pipeline {
    pub fn add(planner: &Planner, settings: &Settings, purpose: Purpose) -> Result<Self> {
        let name = settings.name();
        let graph = planner.graph();
        let target = Target::read(planner, settings)?;
        let scripts = planner.shared("", || {
            let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
            let bare = mlkiln_tpu::toolchain_job(&toolchain.tool);
            Scripts::new(planner, &toolchain.tool, &toolchain.version, bare)
        })?;
        let stage_name = |batch: Option<u64>| match batch {
            Some(size) => format!("{name}/batch_{size}"),
            None => name.to_owned(),
        };
        let mut transforms = BTreeMap::new();
        let mut transform = |batch| -> Result<Transformed> {
            if let Some(model) = transforms.get(&batch) {
                return Ok(*model);
            }
            let id = format!("{}:transform", stage_name(batch));
            let model = target.transform.add(graph, &scripts, id, batch)?;
            Ok(*transforms.entry(batch).or_insert(model))
        };
        let (batches, calibration_batch) = match target.batch_sizes.is_empty() {
            true => (vec![None], None),
            false => (target.batch_sizes.iter().copied().map(Some).collect(), Some(1)),
        };

        let mut tables = Vec::new();
        let calibration = match &target.thresholds {
            Thresholds::NotNeeded => None,
            Thresholds::Given(table) => Some(table.clone()),
            Thresholds::Calibrated(samples) => {
                let id = format!("{name}:calibrate");
                let model = transform(calibration_batch)?;
                let node =
                    calibrate(graph, &scripts, id, model, samples, &target.calibration_arguments)?;
                tables.push((CALIBRATION_TABLE, node));
                Some(Input::Output(node, TreePath::new(CALIBRATION_TABLE)?))
            }
        };
        let is_compared = purpose == Purpose::Delivery || calibration.is_none();
        let recipe = Recipe {
            chip: target.chip,
            model: transform(batches[0])?,
            arguments: target.deploy_arguments.clone(),
            calibration,
            quantize_table: target.quantize_table.clone(),
        };
        let mut subject =
            Subject { scripts: scripts.clone(), reading: target.reading.clone(), recipe };
        if let Some(node) = search(graph, name, &target, &subject)? {
            tables.push((QUANTIZE_TABLE, node));
            subject.recipe.quantize_table =
                Some(Input::Output(node, TreePath::new(QUANTIZE_TABLE)?));
        }

        let comparison = target.comparison.as_ref().filter(|_| is_compared);
        // A node with another key has another id, so that `explain` compares like with like.
        let step =
            if comparison.is_none() && target.comparison.is_some() { "compile" } else { "deploy" };
        let mut stages = Vec::new();
        let mut parts = Vec::new();
        for batch in batches {
            let name = stage_name(batch);
            subject.recipe.model = transform(batch)?;
            let deploy =
                subject.recipe.deploy(graph, &scripts, format!("{name}:{step}"), comparison)?;
            stages.push(Stage { name, subject: subject.clone(), deploy });
            let name = format!("batch {}", batch.unwrap_or(1));
            parts.push(CombineInput { name, node: deploy, counts: true });
        }
        let compiled = match &parts[..] {
            [only] => only.node,
            _ => combine(graph, format!("{name}:combine"), parts)?,
        };
        Ok(Self { target, stages, compiled, tables })
    }
}

/// Adds the search for mixed precision, if the target asks for it.
fn search(
    graph: &Graph,
    name: &str,
    target: &Target,
    subject: &Subject,
) -> Result<Option<NodeRef>> {
    let Some((evaluation, limits)) = target.gate.clone().filter(|_| target.mixes_precision) else {
        return Ok(None);
    };
    let check = target.check.clone();
    Search { name: name.to_owned(), subject: subject.clone(), evaluation, limits, check }
        .add(graph)
        .map(Some)
}
