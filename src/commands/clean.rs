//! `mlkiln clean`: removes what mlkiln put into `out/`, and nothing else.

use std::path::Path;

use anyhow::Result;
use clap::Args;
use mlkiln_cache::Scratch;
use mlkiln_exec::status;
use mlkiln_plan::{MANIFEST, OUT};

use crate::cli::Global;
use crate::console::count;
use crate::deliver::{PARTIAL, remove_listed};
use crate::execution::FAILED;
use crate::{manifest, project, timings};

#[derive(Args)]
pub struct Arguments {
    /// The targets whose outputs to remove [default: all, former ones too]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let file = project::load(global)?;
    let out = file.root().join(OUT);
    let mut folders: Vec<_> = file
        .select(&arguments.targets)?
        .iter()
        .map(|&at| out.join(file.targets()[at].name()))
        .collect();
    if arguments.targets.is_empty() {
        Scratch::remove(&out.join(FAILED));
        [timings::PAGE, timings::TRACE]
            .iter()
            .for_each(|name| drop(std::fs::remove_file(out.join(name))));
        folders = vec![out.clone()];
    }
    let mut removed = 0;
    for folder in folders.iter().filter(|folder| folder.is_dir()) {
        removed += clean(folder)?;
    }
    let _ = std::fs::remove_dir(&out);
    status("Removed", format_args!("{}; the cache still has them", count(removed, "output file")));
    if let Some(left) =
        folders.iter().find(|folder| folder.read_dir().is_ok_and(|mut left| left.next().is_some()))
    {
        status(
            "Kept",
            format_args!("files in {} that no manifest lists as mlkiln's", left.display()),
        );
    }
    Ok(())
}

fn clean(folder: &Path) -> Result<usize> {
    let listed = manifest::files_listed_in(folder);
    let mut removed = remove_listed(folder, &listed)?;
    Scratch::remove(&folder.join(PARTIAL));
    for name in [PARTIAL, MANIFEST] {
        let _ = std::fs::remove_file(folder.join(name));
    }
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            removed += clean(&entry.path())?;
        }
    }
    let _ = std::fs::remove_dir(folder);
    Ok(removed)
}
