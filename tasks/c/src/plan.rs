//! Which nodes a target asks for, and which of their outputs it delivers.

use anyhow::Result;
use mlkiln_codegen::{Options, Profile, TensorNames};
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_import::lowering::to_stablehlo;
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_samples::Evaluation;

use crate::compiler::Compiler;
use crate::objects::{ELF, LIBRARY, OBJECT, Objects, REPORT, SHARED};
use crate::runner::Runner;
use crate::target::{Product, Target};
use crate::{scores, source};

pub fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let graph = planner.graph();
    let mut target = Target::read(planner, settings)?;
    let source = add_source(planner, settings, &target)?;
    let main = format!("{name}.c");
    let planned = Planned::new().add(&main, source, &main)?;
    let others = outputs_where(graph, format!("{name}:source"), source, move |path| path != main);
    let planned = planned.add_all(others, None);
    let objects = match target.product {
        Product::SourceOnly => None,
        _ => Some(add_objects(planner, settings, &target, source)?),
    };
    let planned = match (target.product, &objects) {
        (Product::SourceOnly, _) | (_, None) => planned,
        (Product::Object, Some(objects)) => {
            let id = format!("{name}:weights");
            let weights = outputs_where(graph, id, objects.weights, |path| path.ends_with(".o"));
            planned.add(&format!("{name}.o"), objects.code, OBJECT)?.add_all(weights, None)
        }
        (Product::Library, Some(objects)) => {
            planned.add(&format!("lib{name}.a"), objects.library(planner)?, LIBRARY)?
        }
        (Product::Shared, Some(objects)) => {
            planned.add(&format!("lib{name}.so"), objects.shared(planner)?, SHARED)?
        }
        (Product::Elf, Some(objects)) => {
            let elf = objects.elf(planner, target.memories)?;
            let planned = planned.add(&format!("{name}.elf"), elf, ELF)?;
            planned.add(&format!("{name}.{REPORT}"), elf, REPORT)?
        }
    };
    let limits = mlkiln_samples::limits(settings)?;
    let check = target.check.take();
    if check.is_none() && limits.is_empty() {
        return Ok(planned);
    }
    let is_default = check.as_ref().is_none_or(|check| check.is_default);
    let (program, runner) = add_runnable(planner, settings, &target, source, objects, is_default)?;
    let mut planned = planned;
    if !limits.is_empty() {
        let model = scores::reference(settings, &target.model)?;
        let evaluation = Evaluation::read(planner, settings, None)?;
        let measured =
            scores::evaluate(planner, name, model, (program, runner.clone()), &evaluation)?;
        let advice = "look at the `flags` and at these samples, or lower the limit";
        planned = planned.after(mlkiln_samples::gate(graph, name, measured, limits, advice));
    }
    match check {
        Some(check) => {
            Ok(planned.after(check.add(planner, name, runner, &target.model, program)?))
        }
        None => Ok(planned),
    }
}

/// Adds the nodes up to `NAME:eval`, which measures the program that the target's check runs.
pub fn measure(planner: &Planner, settings: &Settings, evaluation: Evaluation) -> Result<NodeRef> {
    let target = Target::read(planner, settings)?;
    let model = scores::reference(settings, &target.model)?;
    let source = add_source(planner, settings, &target)?;
    let is_default = target.check.as_ref().is_none_or(|check| check.is_default);
    let runnable = add_runnable(planner, settings, &target, source, None, is_default)?;
    scores::evaluate(planner, settings.name(), model, runnable, &evaluation)
}

/// Adds a program that this machine can run, by itself or through the runner that is returned.
/// `is_default` is false if the target asks for a check.
fn add_runnable(
    planner: &Planner,
    settings: &Settings,
    target: &Target,
    source: NodeRef,
    objects: Option<Objects>,
    is_default: bool,
) -> Result<(NodeRef, Option<Runner>)> {
    if is_checked_on_host(planner, settings, target, is_default)? {
        let compiler = Compiler::of_host(target.options.profile)?;
        let name = format!("{}/host", settings.name());
        let objects = Objects::add(planner, name, &target.options, compiler, source)?;
        return Ok((objects.program_on_host(planner)?, None));
    }
    let objects = objects.map_or_else(|| add_objects(planner, settings, target, source), Ok)?;
    Ok((objects.program(planner)?, Runner::of(planner, settings, target.options.profile)?))
}

/// Whether the check compiles the C once more, since this machine may be unable to run the target's
/// own objects. A check that is asked for runs those whenever it can: for Coral, under qemu.
fn is_checked_on_host(
    planner: &Planner,
    settings: &Settings,
    target: &Target,
    is_default: bool,
) -> Result<bool> {
    if !settings.texts("runner").is_empty() {
        return Ok(false);
    }
    if target.options.profile == Profile::Coral {
        return Ok(is_default);
    }
    let is_for_a_machine = |flag: &String| flag.starts_with("-m") || flag.starts_with("-nostd");
    let compiler = find_compiler(planner, settings, target);
    if is_default && (compiler.is_err() || target.flags.iter().any(is_for_a_machine)) {
        return Ok(true);
    }
    let is_plain_cc = !settings.has("compiler") && target.flags.is_empty();
    Ok(!is_plain_cc && compiler?.is_cross(planner)?)
}

/// Adds the nodes up to the target's executable. That is the node's only output, its facts are the
/// [`Interface`](mlkiln_codegen::Interface), and [`execute`](crate::execute) runs it.
pub fn program(planner: &Planner, settings: &Settings) -> Result<NodeRef> {
    let target = Target::read(planner, settings)?;
    let source = add_source(planner, settings, &target)?;
    add_objects(planner, settings, &target, source)?.program(planner)
}

fn add_source(planner: &Planner, settings: &Settings, target: &Target) -> Result<NodeRef> {
    let module = to_stablehlo(planner, settings, &target.model)?;
    let shown = match &module {
        Input::Source(_) => target.model.written.clone(),
        Input::Output(..) => format!("{} as StableHLO", target.model.written),
    };
    let options = target.options.clone();
    let memories = target.memories;
    let Some(onnx) = target.model.onnx() else {
        return Ok(source::add(planner.graph(), module, shown, options, memories));
    };
    onnx.with_files(planner.graph(), &format!("{}:source", options.name), move |graph, files| {
        let ends = [&files.summary.inputs, &files.summary.outputs];
        let [inputs, outputs] = ends.map(|end| end.iter().map(|x| x.name.clone()).collect());
        let options = Options { names: TensorNames { inputs, outputs }, ..options.clone() };
        Ok(source::add(graph, module.clone(), shown.clone(), options, memories))
    })
}

fn add_objects(
    planner: &Planner,
    settings: &Settings,
    target: &Target,
    source: NodeRef,
) -> Result<Objects> {
    let compiler = find_compiler(planner, settings, target)?;
    Objects::add(planner, settings.name().to_owned(), &target.options, compiler, source)
}

fn find_compiler(planner: &Planner, settings: &Settings, target: &Target) -> Result<Compiler> {
    let driver = target.find_compiler(planner, settings)?;
    Ok(Compiler::new(driver, target.options.profile, &target.flags))
}

/// The outputs of `node` whose paths `keep` accepts.
fn outputs_where(
    graph: &Graph,
    id: String,
    node: NodeRef,
    keep: impl Fn(&str) -> bool + Send + Sync + 'static,
) -> NodeRef {
    graph.view(id, node, [], move |finished| {
        let mut files = finished.record(node)?.outputs.clone();
        files.retain(|path, _| keep(path.as_str()));
        Ok(files)
    })
}
