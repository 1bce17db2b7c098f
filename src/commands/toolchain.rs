//! `mlkiln toolchain`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Subcommand;
use mlkiln_cache::Size;
use mlkiln_exec::status;
use mlkiln_plan::{BuildFile, Problem};
use mlkiln_toolchain::{CMAKE, ENVIRONMENTS, Installs, PACKAGES, Package, TPU_MLIR};

use crate::cli::Global;
use crate::console::{answer, answer_json};
use crate::project::Project;

#[derive(Subcommand)]
pub enum Arguments {
    /// Install tools now, instead of when a build first needs them
    Install {
        /// NAME or NAME==VERSION; in a project, NAME is the one it uses [default: tpu_mlir cmake]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        /// Install this wheel, without pip or a network
        #[arg(long, value_name = "WHEEL")]
        from: Vec<PathBuf>,
    },
    /// List the installed tools, and check that none was altered
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let installs = Installs::from_env()?;
    match arguments {
        Arguments::Install { names, from } => install(global, &installs, names, from),
        Arguments::List { json } => list(&installs, *json),
    }
}

fn install(global: &Global, installs: &Installs, names: &[String], from: &[PathBuf]) -> Result<()> {
    for wheel in from {
        let origin = installs.install_from(wheel)?;
        status("Ready", format_args!("{} {}", origin.name, origin.version));
    }
    let mut names: Vec<_> = names.iter().map(String::as_str).collect();
    if names.is_empty() && from.is_empty() {
        names = vec![TPU_MLIR.name, CMAKE.name];
    }
    let in_project = global.directory.is_some() || BuildFile::find(Path::new(".")).is_ok();
    let project = (in_project && !names.is_empty()).then(|| Project::open(global)).transpose()?;
    let planner = project.as_ref().map(|project| &project.planner);
    for word in names {
        let (name, version) = word.split_once("==").map_or((word, None), |(n, v)| (n, Some(v)));
        let environment = ENVIRONMENTS.iter().find(|environment| environment.name == word);
        let root = match (Package::named(name), environment, planner) {
            (Some(package), _, Some(planner)) if version.is_none() => {
                mlkiln_toolchain::wheel(planner, package)?.tool.root()?
            }
            (Some(package), ..) => {
                installs.install(package, version.unwrap_or(package.default_version()))?
            }
            (_, Some(environment), Some(planner)) => {
                mlkiln_toolchain::python(planner, environment)?.tool.root()?
            }
            (_, Some(environment), None) => environment.managed(installs).tool.root()?,
            (None, None, _) => {
                let known =
                    PACKAGES.iter().map(|p| p.name).chain(ENVIRONMENTS.iter().map(|e| e.name));
                bail!(Problem::new(format_args!("there is no tool `{word}`")).suggest(name, known));
            }
        };
        status("Ready", format_args!("{name} in {}", root.display()));
    }
    Ok(())
}

fn list(installs: &Installs, json: bool) -> Result<()> {
    let listed = installs.list()?;
    if json {
        return answer_json(&listed);
    }
    if listed.is_empty() {
        status("Empty", format_args!("nothing is installed in {}", installs.dir().display()));
    }
    for install in listed {
        let origin = &install.origin;
        let size = Size(install.size).to_string();
        let damage = install.damage.map(|damage| format!("  (altered: {damage})"));
        answer(format_args!(
            "{:<12} {:<10} {:.12} {size:>9}  {}{}",
            origin.name,
            origin.version,
            origin.sha256,
            install.path.display(),
            damage.unwrap_or_default()
        ));
    }
    Ok(())
}
