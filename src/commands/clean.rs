//! `mlkiln clean`: removes what mlkiln put into `out/`, and nothing else.

use anyhow::Result;
use clap::Args;
use mlkiln_cache::Scratch;
use mlkiln_driver::delivery::{clean, leftovers, leftovers_in_scope};
use mlkiln_driver::execution::FAILED;
use mlkiln_exec::status;
use mlkiln_plan::{BuildFile, OUT, is_named_by};

use crate::cli::Global;
use crate::console::count;
use crate::{project, timings};

#[derive(Args)]
pub struct Arguments {
    /// The targets whose outputs to remove, former ones too [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Remove only what targets have left that Build.toml does not have any more
    #[arg(long, conflicts_with = "targets")]
    stale: bool,
}

/// The present and former targets that the command line names. `None` stands for all.
fn named(file: &BuildFile, arguments: &Arguments) -> Result<Option<Vec<String>>> {
    let name_of = |index: usize| file.targets()[index].name().to_owned();
    if arguments.stale {
        return Ok(Some(leftovers_in_scope(file)));
    }
    if arguments.targets.is_empty() {
        let of_model = || file.in_scope().map(name_of).chain(leftovers_in_scope(file)).collect();
        return Ok((!file.is_at_root()).then(of_model));
    }
    let gone = leftovers(file);
    let mut names = Vec::new();
    for word in &arguments.targets {
        // A target's own name does not stand for its variants, whether present or former.
        let is_exact = file.index_of(word).is_some() || gone.contains(word);
        let former = gone.iter().filter(|it| *it == word || (!is_exact && is_named_by(it, word)));
        let former: Vec<_> = former.cloned().collect();
        match file.select(&[word]) {
            Ok(_) if gone.contains(word) => {}
            Ok(present) => names.extend(present.into_iter().map(name_of)),
            Err(problem) if former.is_empty() => return Err(problem.into()),
            Err(_) => {}
        }
        names.extend(former);
    }
    Ok(Some(names))
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let file = project::load(global)?;
    let out = file.root().join(OUT);
    let names = named(&file, arguments)?;
    let folders = match &names {
        Some(names) => names.iter().map(|name| out.join(name)).collect(),
        None => {
            Scratch::remove(&out.join(FAILED));
            for name in [timings::PAGE, timings::TRACE, crate::comparison::page::NAME] {
                let _ = std::fs::remove_file(out.join(name));
            }
            vec![out]
        }
    };
    let removed = clean(&file, names)?;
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
