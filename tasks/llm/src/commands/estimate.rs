//! `mlkiln estimate`: size, device memory and speed, with nothing built.

use anyhow::Result;
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_cache::Size;
use mlkiln_exec::{check_interrupt, warn};
use mlkiln_plan::Planner;
use mlkiln_plan::commands::{Host, MeasureCommand, Project, Selected};
use mlkiln_plan::figures::Measured;

use crate::estimate::Estimate;
use crate::options::Options;
use crate::runtime;

pub const COMMAND: MeasureCommand = MeasureCommand { flags: Arguments::augment_args, run };

#[derive(Args)]
struct Arguments {
    /// Build the models, and measure their size and what Sophgo's runtime allocates on the emulator
    #[arg(long)]
    emulator: bool,
}

fn run(
    host: &dyn Host,
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
) -> Result<Vec<Measured>> {
    let arguments = Arguments::from_arg_matches(given)?;
    let mut all = Vec::new();
    for &Selected { target, .. } in selected {
        let found = match arguments.emulator {
            true => measure(project, target),
            false => estimate(project.planner(), target),
        };
        check_interrupt()?;
        match found {
            Ok(measured) => all.push(measured),
            Err(error) if selected.len() == 1 => return Err(error),
            Err(error) => {
                let name = project.planner().file().targets()[target].name();
                warn(format_args!("cannot estimate `{name}`: {}", host.describe(&error)));
            }
        }
    }
    Ok(all)
}

fn estimate(planner: &Planner, target: usize) -> Result<Measured> {
    let settings = &planner.file().targets()[target].settings;
    let options = Options::read(settings)?;
    let estimate = Estimate::of_target(planner, settings, &options)?;
    let mut details = vec![match estimate.has_speed() {
        true => "Speeds are estimates, for a full prompt and a full KV cache.".to_owned(),
        false => format!("No speed is given, as Sophgo has published none for {}.", options.chip),
    }];
    if options.devices_per_net() > 1 {
        details.push("With \"tp\", tpu_mlir gives each device the whole model.".to_owned());
    } else if options.is_pipeline() {
        details.push("The memory is that of the pipeline's fullest device.".to_owned());
    }
    details.extend(estimate.miss.as_ref().map(|miss| miss.join("; ")));
    Ok(Measured { target, figures: estimate.figures(), details, ..Measured::default() })
}

/// The size and memory of the built model, with the speeds of its estimate if it has one.
fn measure(project: &mut dyn Project, target: usize) -> Result<Measured> {
    let emulator = runtime::load_on_emulator(project, target)?;
    let estimated = estimate(project.planner(), target).ok();
    let mut measured = estimated.unwrap_or(Measured { target, ..Measured::default() });
    let figures = [("bmodel_bytes", emulator.file_size()), ("device_bytes", emulator.allocated())];
    let mut replaced = Vec::new();
    for (name, bytes) in figures {
        let estimated = measured.figures.insert(name.to_owned(), bytes.into());
        replaced.extend(estimated.and_then(|bytes| bytes.as_u64()).map(Size));
    }
    measured.details.push(match replaced[..] {
        [size, memory] => {
            format!("Size and memory are measured; the estimate is {size} and {memory}.")
        }
        _ => "Size and memory are measured.".to_owned(),
    });
    Ok(measured)
}
