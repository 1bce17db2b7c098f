//! `mlkiln inspect`.

mod bmodel;
mod checkpoint;

use anyhow::Result;
use clap::{ArgMatches, Args, FromArgMatches};
use mlkiln_plan::commands::{Host, ModelCommand};

pub const COMMAND: ModelCommand = ModelCommand { flags: Arguments::augment_args, run };

#[derive(Args)]
struct Arguments {
    /// A model's folder, a .gguf file, hf:ORG/NAME, or a .bmodel file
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
    } else {
        checkpoint::show(host, &model, json)
    }
}
