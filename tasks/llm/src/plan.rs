//! Plans one target: finds its model, checks its settings, and hands it to a front end.

use anyhow::Result;
use mlkiln_cache::TreePath;
use mlkiln_plan::figures::{ESTIMATE, RUNTIMES};
use mlkiln_plan::{Planned, Planner, Settings};
use mlkiln_tpu::Compiler;

use crate::assemble::{Assembly, main_output};
use crate::config_folder::CONFIG_FOLDER;
use crate::estimate::Estimate;
use crate::location::Finder;
use crate::options::Options;
use crate::reader::{Opened, Read, Stored};
use crate::runtime::programs;
use crate::{bridge, native, route};

/// Adds a target's nodes to the graph: at once, or when the targets that make its model have finished.
pub fn plan(planner: &Planner, settings: &Settings) -> Result<Planned> {
    let options = Options::read(settings)?;
    let producers = Finder { planner, settings }.producers()?;
    if producers.is_empty() {
        return plan_found(Finder { planner, settings }, options);
    }
    // The toolchain is pinned now, and a machine that lacks a program says so before any training.
    Compiler::of(planner)?;
    let promised = [&main_output(settings.name(), &options).0, CONFIG_FOLDER].map(TreePath::new);
    let promised = promised.into_iter().collect::<Result<_, _>>()?;
    Ok(planner.plan_later(settings, producers.clone(), promised, move |planner, settings, done| {
        let finder = Finder { planner, settings };
        producers.iter().try_for_each(|&node| finder.note_outputs(node, done))?;
        plan_found(finder, options.clone())
    }))
}

/// Reads the model that has been `opened`, and fails if `build` would refuse it. It needs no toolchain.
pub fn check(finder: Finder, opened: &Opened) -> Result<Read> {
    let Finder { planner, settings } = finder;
    let mut options = Options::read(settings)?;
    let read = opened.read(finder, &mut options, route::PROVEN_VERSION)?;
    match &read {
        Read::Native(checkpoint) if opened.has_tensors => {
            native::check(planner, settings, &options, checkpoint)?;
        }
        Read::Native(checkpoint) => native::check_settings(settings, &options, checkpoint)?,
        Read::Bridged(_) if opened.has_tensors => {
            bridge::Model::new(finder, &options, opened)?;
        }
        Read::Bridged(_) => {}
    }
    for_the_device(Planned::new(), settings, &options, opened, &read).map(|_| read)
}

fn plan_found(finder: Finder, mut options: Options) -> Result<Planned> {
    let Finder { planner, settings } = finder;
    let target = settings.name();
    let graph = planner.graph();
    route::check_version(planner, &options)?;
    crate::estimate::check_before_download(planner, settings, &options)?;
    let opened = Opened::new(finder, true)?;
    let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
    let read = opened.read(finder, &mut options, &toolchain.version)?;
    let compiler = Compiler::of(planner)?;
    let assembly = Assembly { graph, compiler: &compiler, target, options: &options };
    let planned = match &read {
        Read::Native(checkpoint) => native::plan(planner, settings, &assembly, checkpoint)?,
        Read::Bridged(_) => bridge::plan(finder, &assembly, &opened)?,
    };
    let planned = crate::eval::add_gate(planner, settings, planned)?;
    let planned = planned.provenance("toolchain", format!("tpu_mlir {}", toolchain.version));
    let mut planned = for_the_device(planned, settings, &options, &opened, &read)?;
    let adapter = finder.find("adapter")?.and_then(|adapter| adapter.revision);
    for (name, revision) in [("revision", opened.location.revision), ("adapter_revision", adapter)]
    {
        if let Some(revision) = revision {
            planned = planned.provenance(name, revision);
        }
    }
    Ok(planned)
}

/// Adds the programs that run the model and its estimate. Fails if none does, or if it is too large.
fn for_the_device(
    planned: Planned,
    settings: &Settings,
    options: &Options,
    opened: &Opened,
    read: &Read,
) -> Result<Planned> {
    if options.only_mlir {
        return Ok(planned);
    }
    let family = opened.summary()?.family;
    let mut planned = planned.provenance(RUNTIMES, programs::fitting(settings, options, &family)?);
    let (Read::Native(checkpoint) | Read::Bridged(Stored::Folder(checkpoint))) = read else {
        return Ok(planned);
    };
    // A bridged model may have no estimate. Its bmodel is held to `max_device_memory` all the same.
    let name = checkpoint.config_name();
    if let Ok(estimate) = Estimate::of(settings, options, &name, &checkpoint.config) {
        estimate.check_limit(settings)?;
        planned = planned.provenance(ESTIMATE, estimate.figures());
    }
    // No mode takes less than four bits for a weight.
    let elements = checkpoint.tensors.values().map(|tensor| tensor.shape.iter().product::<u64>());
    Ok(planned.at_least(elements.sum::<u64>() / 2))
}
