//! `mlkiln clean`: removes what mlkiln put into `out/`, and nothing else.

use anyhow::Result;
use clap::Args;
use mlkiln_cache::Scratch;
use mlkiln_driver::delivery::clean;
use mlkiln_driver::execution::FAILED;
use mlkiln_exec::status;
use mlkiln_plan::OUT;

use crate::cli::Global;
use crate::console::count;
use crate::{project, timings};

#[derive(Args)]
pub struct Arguments {
    /// The targets whose outputs to remove [default: all, former ones too]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let file = project::load(global)?;
    let out = file.root().join(OUT);
    let (removed, folders) = if arguments.targets.is_empty() {
        Scratch::remove(&out.join(FAILED));
        for name in [timings::PAGE, timings::TRACE, crate::comparison::page::NAME] {
            let _ = std::fs::remove_file(out.join(name));
        }
        (clean(&file, None)?, vec![out.clone()])
    } else {
        let chosen = file.select(&arguments.targets)?;
        let names: Vec<_> = chosen.iter().map(|&at| file.targets()[at].name().to_owned()).collect();
        let folders = names.iter().map(|name| out.join(name)).collect();
        (clean(&file, Some(names))?, folders)
    };
    let _ = std::fs::remove_dir(&out);
    status("Removed", format_args!("{}; the cache still has them", count(removed, "output file")));
    if let Some(left) =
        folders.iter().find(|folder| folder.read_dir().is_ok_and(|mut left| left.next().is_some()))
    {
        status(
            "Kept",
            format_args!("files in {} that this project did not deliver", left.display()),
        );
    }
    Ok(())
}
