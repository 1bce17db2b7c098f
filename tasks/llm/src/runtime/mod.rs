//! What runs a built model: Sophgo's demo programs on a device, and its runtime on the emulator.

mod conversation;
pub mod programs;

use anyhow::{Context, Result, bail};
use mlkiln_plan::Settings;
use mlkiln_plan::commands::Project;
use mlkiln_tpu::BMODEL;
use mlkiln_tpu::runtime::Emulator;

use self::conversation::Conversation;
use crate::assemble::main_output;
use crate::built::Built;
use crate::config_folder::EMBEDDING_FILE;
use crate::options::Options;

/// Builds a target of any family, and loads its bmodel on the emulator.
pub fn load_on_emulator(project: &mut dyn Project, target: usize) -> Result<Emulator> {
    let settings = project.planner().file().targets()[target].settings.clone();
    let options = Options::read(&settings)?;
    check_emulated(&settings, &options)?;
    project.plan(target)?;
    let built = project.planner().plan_of(target).context("the target has been planned")?.root;
    let (bmodel, _) = main_output(settings.name(), &options);
    Emulator::start(project, settings.name(), options.chip, (built, &bmodel), None)
}

/// Passes each token of the greedy answer that a target's bmodel gives on the emulator to `emit`, up
/// to and with an end token. The prompt and `max_tokens` must fit the model's lengths.
pub fn generate_on_emulator(
    project: &dyn Project,
    (settings, built): (&Settings, &Built),
    prompt: &[u32],
    end_tokens: &[u32],
    max_tokens: usize,
    emit: &mut dyn FnMut(u32) -> Result<()>,
) -> Result<()> {
    let options = &built.options;
    check_emulated(settings, options)?;
    let table = options.embedding_disk.then_some((built.config, EMBEDDING_FILE));
    let emulator =
        Emulator::start(project, settings.name(), options.chip, (built.model, BMODEL), table)?;
    let mut conversation = Conversation::new(emulator, options)?;
    let mut last = None;
    for _ in 0..max_tokens {
        let token = match last {
            None => conversation.read_prompt(prompt)?,
            Some(token) => conversation.decode(token)?,
        };
        emit(token)?;
        if end_tokens.contains(&token) {
            break;
        }
        last = Some(token);
    }
    Ok(())
}

/// Refuses a target that has no single bmodel for one device.
fn check_emulated(settings: &Settings, options: &Options) -> Result<()> {
    if options.only_mlir {
        let problem = settings.problem("only_mlir", "there is no bmodel for `--emulator` to load");
        bail!(problem.help("remove `only_mlir`"));
    }
    if options.num_device > 1 {
        let problem = settings.problem("num_device", "the emulator is a single device");
        bail!(problem.help("leave out `--emulator`, or use a variant with num_device = 1"));
    }
    Ok(())
}
