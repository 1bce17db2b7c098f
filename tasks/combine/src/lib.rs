//! The `combine` kind: several bmodels as one, as `model_tool --combine` joins them.
//!
//! Each input is stored in sections once, and joining them reads only their tables.

mod clashes;
mod import;

mlkiln_logic::include_digests!();

use anyhow::{Result, bail};
use mlkiln_graph::NodeRef;
use mlkiln_plan::commands::{Commands, MeasureCommand};
use mlkiln_plan::{Kind, Planned, Planner, Setting, Settings, Type};
use mlkiln_samples::measure_each;
use mlkiln_tpu::device::{MAX_DEVICE_MEMORY, MemoryLimit, footprint};
use mlkiln_tpu::{BMODEL, CombineInput, combine};

/// `[combine.NAME]` in Build.toml.
pub const KIND: Kind = Kind {
    name: "combine",
    about: "Several bmodels as one.",
    keys: KEYS,
    plan,
    commands: Commands { estimate: Some(ESTIMATE), ..Commands::NONE },
};

const KEYS: &[Setting] = &[
    Setting::new(
        "inputs",
        Type::List(&Type::Path),
        "The bmodels to join: files, or outputs of other targets such as out/NAME/NAME.bmodel.",
    )
    .required(),
    MAX_DEVICE_MEMORY,
];

const ESTIMATE: MeasureCommand = MeasureCommand {
    flags: |command| command,
    run: |_, project, selected, _| {
        measure_each(project, selected, |planner, settings| {
            estimate(planner, settings, add(planner, settings)?)
        })
    },
};

fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let name = settings.name();
    let combined = add(planner, settings)?;
    let planned = Planned::new().add(&format!("{name}.bmodel"), combined, BMODEL)?;
    let Some(limit) = MemoryLimit::read(settings)? else { return Ok(planned) };
    let advice = "leave an input out, or build it in a smaller format";
    let held = limit.hold(planner.graph(), format!("{name}:memory"), combined, advice)?;
    Ok(planned.after(held).after(estimate(planner, settings, combined)?))
}

fn estimate(planner: &Planner, settings: &Settings, combined: NodeRef) -> Result<NodeRef> {
    footprint(planner.graph(), format!("{}:estimate", settings.name()), combined, BMODEL)
}

/// Adds the nodes up to `NAME:combine`, whose output is [`BMODEL`].
fn add(planner: &Planner, settings: &Settings) -> Result<NodeRef> {
    let name = settings.name();
    let graph = planner.graph();
    let mut inputs = Vec::new();
    for (number, written) in (1..).zip(settings.texts("inputs")) {
        if written.to_lowercase().ends_with(".cvimodel") {
            let message = format!("`{written}` is a cvimodel, and only bmodels can be combined");
            bail!(settings.item_problem("inputs", written, message));
        }
        let file = planner.input(settings, "inputs", written)?;
        let node = import::add(graph, format!("{name}/input_{number}:import"), written, file);
        inputs.push((written.to_owned(), node));
    }
    if inputs.is_empty() {
        bail!(settings.problem("inputs", "`inputs` is empty").help("name the bmodels to join"));
    }
    let id = format!("{name}:combine");
    let imports: Vec<_> = inputs.iter().map(|input| input.1).collect();
    Ok(graph.then(id.clone(), imports, move |graph, done| {
        let contents = inputs.iter().map(|(written, node)| Ok((&**written, done.facts(*node)?)));
        clashes::ensure_none(&contents.collect::<Result<Vec<_>>>()?)?;
        let part = |(number, (_, node)): (usize, &(String, NodeRef))| CombineInput {
            name: format!("input {number}"),
            node: *node,
            counts: true,
        };
        combine(graph, id.clone(), (1..).zip(&inputs).map(part).collect())
    }))
}
