//! Which nodes a target asks for, and which of their outputs it delivers.

use anyhow::Result;
use mlkiln_codegen::{Options, Profile, TensorNames};
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_import::lowering::to_stablehlo;
use mlkiln_plan::{Planned, Planner, Settings};

use crate::check::Check;
use crate::compiler::Compiler;
use crate::objects::{ELF, LIBRARY, OBJECT, Objects, REPORT, SHARED};
use crate::runner::Runner;
use crate::source;
use crate::target::{Product, Target};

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
    let Some(check) = target.check.take() else { return Ok(planned) };
    let (program, runner) = if is_checked_on_host(planner, settings, &target, &check)? {
        let compiler = Compiler::of_host(target.options.profile)?;
        let objects =
            Objects::add(planner, format!("{name}/host"), &target.options, compiler, source)?;
        (objects.program_on_host(planner)?, None)
    } else {
        let objects =
            objects.map_or_else(|| add_objects(planner, settings, &target, source), Ok)?;
        (objects.program(planner)?, Runner::of(planner, settings, target.options.profile)?)
    };
    Ok(planned.after(check.add(planner, name, runner, &target.model, program)?))
}

/// Whether the check compiles the C once more, since this machine may be unable to run the target's
/// own objects. A check that is asked for runs those whenever it can: for Coral, under qemu.
fn is_checked_on_host(
    planner: &Planner,
    settings: &Settings,
    target: &Target,
    check: &Check,
) -> Result<bool> {
    if !settings.texts("runner").is_empty() {
        return Ok(false);
    }
    if target.options.profile == Profile::Coral {
        return Ok(check.is_default);
    }
    let is_for_a_machine = |flag: &String| flag.starts_with("-m") || flag.starts_with("-nostd");
    let compiler = find_compiler(planner, settings, target);
    if check.is_default && (compiler.is_err() || target.flags.iter().any(is_for_a_machine)) {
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
