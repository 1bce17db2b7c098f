//! What runs a built model: Sophgo's demo programs on a device, and its runtime on the emulator.

pub mod programs;

use anyhow::{Context, Result, bail};
use mlkiln_plan::commands::Project;
use mlkiln_tpu::runtime::Emulator;

use crate::assemble::main_output;
use crate::options::Options;

/// Builds a target, and loads its bmodel on the emulator.
pub fn start_emulator(project: &mut dyn Project, target: usize) -> Result<(Options, Emulator)> {
    let settings = &project.planner().file().targets()[target].settings;
    let name = settings.name().to_owned();
    let options = Options::read(settings)?;
    if options.only_mlir {
        let problem = settings.problem("only_mlir", "there is no bmodel for `--emulator` to load");
        bail!(problem.help("remove `only_mlir`"));
    }
    if options.num_device > 1 {
        let problem = settings.problem("num_device", "the emulator is a single device");
        bail!(problem.help("leave out `--emulator`, or use a variant with num_device = 1"));
    }
    Emulator::libraries(options.chip)?;
    project.plan(target)?;
    let built = project.planner().plan_of(target).context("the target has been planned")?.root;
    let (bmodel, _) = main_output(&name, &options);
    let emulator = Emulator::start(project, &name, options.chip, built, &bmodel)?;
    Ok((options, emulator))
}
