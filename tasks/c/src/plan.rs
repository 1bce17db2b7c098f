//! Which nodes a target asks for, and which of their outputs it delivers.

use anyhow::Result;
use mlkiln_graph::{Graph, Input, NodeRef};
use mlkiln_import::lowering::to_stablehlo;
use mlkiln_plan::{Planned, Planner, Settings};

use crate::compiler::Compiler;
use crate::objects::{ELF, LIBRARY, OBJECT, Objects, REPORT};
use crate::source;
use crate::target::{Product, Target};

pub fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let graph = planner.graph();
    let target = Target::read(planner, settings)?;
    let source = add_source(planner, settings, &target)?;
    let main = format!("{name}.c");
    let planned = Planned::new().add(&main, source, &main)?;
    let others = outputs_where(graph, format!("{name}:source"), source, move |path| path != main);
    let planned = planned.add_all(others, None);
    if target.product == Product::SourceOnly && target.check.is_none() {
        return Ok(planned);
    }
    let objects = add_objects(planner, settings, &target, source)?;
    let planned = match target.product {
        Product::SourceOnly => planned,
        Product::Object => {
            let id = format!("{name}:weights");
            let weights = outputs_where(graph, id, objects.weights, |path| path.ends_with(".o"));
            planned.add(&format!("{name}.o"), objects.code, OBJECT)?.add_all(weights, None)
        }
        Product::Library => {
            planned.add(&format!("lib{name}.a"), objects.library(planner)?, LIBRARY)?
        }
        Product::Elf => {
            let elf = objects.elf(planner, target.memories)?;
            let planned = planned.add(&format!("{name}.elf"), elf, ELF)?;
            planned.add(&format!("{name}.{REPORT}"), elf, REPORT)?
        }
    };
    let Some(check) = target.check else { return Ok(planned) };
    let program = objects.program(planner)?;
    Ok(planned.after(check.add(planner, &target.options, &target.model, program)?))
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
    Ok(source::add(planner.graph(), module, shown, target.options.clone(), target.memories))
}

fn add_objects(
    planner: &Planner,
    settings: &Settings,
    target: &Target,
    source: NodeRef,
) -> Result<Objects> {
    let driver = target.find_compiler(planner, settings)?;
    let compiler = Compiler::new(driver, target.options.profile, &target.flags);
    Objects::add(planner, &target.options, compiler, source)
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
