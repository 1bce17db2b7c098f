//! `mlkiln inspect`.

mod adapter;
mod bmodel;
mod checkpoint;

use anyhow::Result;
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_plan::FILE_NAME;
use mlkiln_plan::commands::{Host, ModelCommand, Project};

pub const COMMAND: ModelCommand = ModelCommand { flags: Arguments::augment_args, run };

#[derive(Args)]
struct Arguments {
    /// A model's folder, a .gguf file, hf:ORG/NAME, a .bmodel file, or a target's name
    #[arg(value_name = "MODEL")]
    model: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn run(host: &dyn Host, given: &ArgMatches) -> Result<()> {
    let Arguments { model, json } = Arguments::from_arg_matches(given)?;
    let path = host.folder()?.join(&model);
    if path.extension().is_some_and(|end| end == "bmodel") && !path.is_dir() {
        bmodel::show(host, &path, json)
    } else if !path.exists()
        && let Some((project, target)) = find_target(host, &model)?
    {
        checkpoint::show_target(host, &*project, target, json)
    } else {
        checkpoint::show_model(host, &model, json)
    }
}

/// The project here and the index of its target `name`, if there are both.
fn find_target<'a>(
    host: &'a dyn Host,
    name: &str,
) -> Result<Option<(Box<dyn Project + 'a>, usize)>> {
    let has_project = host.folder()?.ancestors().any(|folder| folder.join(FILE_NAME).exists());
    if mlkiln_plan::is_on_hub(name) || !has_project {
        return Ok(None);
    }
    let project = host.open_build_file()?;
    let target = project.planner().file().index_of(name);
    Ok(target.map(|target| (project, target)))
}
