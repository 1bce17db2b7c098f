//! `mlkiln which`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use mlkiln_driver::makers::{Maker, makers_of};
use mlkiln_plan::manifest::{Manifest, Origin, Output, flattened};
use mlkiln_plan::{BuildFile, OUT};
use mlkiln_remote::Remotes;
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json, plain_value};
use crate::project::{self, open_store};

#[derive(Args)]
pub struct Arguments {
    /// A file that a build delivered, under any name
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let shown = arguments.file.display();
    ensure!(
        !arguments.file.is_dir(),
        "{shown} is a folder; name a file in it, or use `mlkiln check`"
    );
    let file = Output::read(&arguments.file)?;
    let project = project::load_if_any(global).unwrap_or_else(project::blank)?;
    let store = open_store()?;
    let remotes = Remotes::connect(&project, &global.remote.choices(), &store)?;
    remotes.stop_uploads();
    let mut makers = makers_of(&store, file)?;
    if makers.is_empty() {
        makers = delivered_here(&project, file);
    }
    if arguments.json {
        answer_json(&json!({"size": file.size, "blake3": file.blake3, "made_by": makers}))?;
    } else {
        makers.iter().for_each(|maker| answer(describe(maker)));
    }
    if makers.is_empty() {
        let (searched, advice) = match store.remote() {
            Some(_) => {
                ("neither this machine's cache nor the shared one knows", "cleaned out of them")
            }
            None => {
                ("this machine's cache does not know", "built elsewhere: try --remote-cache URL")
            }
        };
        bail!("{searched} {shown}; it may have been changed since its build, or {advice}");
    }
    Ok(())
}

/// The folders in the project's `out/` whose manifests list `file`.
fn delivered_here(project: &BuildFile, file: Output) -> Vec<Maker> {
    let folders = project.root().join(OUT).read_dir().into_iter().flatten().flatten();
    let manifests = folders.filter_map(|folder| Manifest::in_folder(&folder.path()));
    let maker = |manifest: Manifest| {
        let (path, _) = manifest.outputs.iter().find(|(_, listed)| **listed == Some(file))?;
        manifest.complete.then(|| Maker::of(&manifest, path, None))
    };
    manifests.filter_map(maker).collect()
}

fn describe(maker: &Maker) -> String {
    let Maker { target, path, origin, upstream, commit } = maker;
    let mut lines = vec![format!("{path} of [{}] {target}", origin.kind)];
    lines.extend(commit.iter().map(|commit| format!("    built at git commit {commit}")));
    lines.extend(entries(origin).map(|entry| format!("    {entry}")));
    for (name, origin) in upstream {
        lines.push(format!("    made from [{}] {name}", origin.kind));
        lines.extend(entries(origin).map(|entry| format!("        {entry}")));
    }
    // A shared cache may hold any text.
    lines.iter().map(|line| line.replace(char::is_control, " ")).collect::<Vec<_>>().join("\n")
}

/// The provenance and the settings, without the flags that are off.
fn entries(origin: &Origin) -> impl Iterator<Item = String> {
    let all = [&origin.provenance, &origin.settings].into_iter().flat_map(flattened);
    let told = all.filter(|(_, value)| *value != false);
    told.map(|(name, value)| format!("{name} = {}", plain_value(Some(&value))))
}
