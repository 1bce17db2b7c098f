//! Where a target's model is.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_hub::{Snapshot, Spec};
use mlkiln_plan::{Planner, Settings};

use crate::checkpoint::Checkpoint;

/// What the key `model` names.
pub enum Location {
    /// A folder, by its absolute path.
    Folder(PathBuf),
    /// A GGUF file, by its absolute path.
    Gguf(PathBuf),
    /// A pinned revision on the hub.
    Hub(Arc<Snapshot>),
}

impl Location {
    /// Finds the model that is `written`, pinning it if it is on the hub.
    pub fn find(planner: &Planner, settings: &Settings, written: &str) -> Result<Self> {
        if let Some(spec) = Spec::parse(written) {
            let spec =
                spec.map_err(|error| settings.problem("model", format_args!("{error:#}")))?;
            if spec.path().is_some() {
                bail!(settings.problem("model", "write `hf:ORG/NAME` or `hf:ORG/NAME@REVISION`"));
            }
            return Ok(Self::Hub(mlkiln_hub::snapshot(planner, &spec)?));
        }
        if written.is_empty() {
            bail!(
                settings
                    .problem("model", "`model` is empty")
                    .help("write \".\" for the folder of Build.toml")
            );
        }
        let path = planner.path(settings, "model", written)?;
        match std::fs::metadata(&path) {
            Ok(found) if found.is_dir() => Ok(Self::Folder(path)),
            Ok(_) if written.to_ascii_lowercase().ends_with(".gguf") => Ok(Self::Gguf(path)),
            Ok(_) => {
                let problem = settings.problem(
                    "model",
                    format_args!("`{written}` is neither a folder nor a .gguf file"),
                );
                bail!(problem.help("name the folder that holds config.json and the weights"))
            }
            Err(error) => {
                let problem = planner.missing(settings, "model", written, &error);
                let on_hub =
                    !written.starts_with(['.', '~', '/']) && written.matches('/').count() == 1;
                if on_hub && !path.parent().is_some_and(|folder| folder.exists()) {
                    bail!(problem.help(format_args!(
                        "for a model on the Hugging Face hub, write \"hf:{written}\""
                    )));
                }
                bail!(problem)
            }
        }
    }

    /// The checkpoint there, read once for all targets. A GGUF file is none.
    pub fn open(&self, planner: &Planner, written: &str) -> Result<Option<Arc<Checkpoint>>> {
        let (files, store) = (planner.files(), planner.store());
        let checkpoint = match self {
            Self::Gguf(_) => return Ok(None),
            Self::Hub(snapshot) => {
                planner.shared(written, || Checkpoint::open_hub(snapshot, written, files, store))
            }
            Self::Folder(folder) => {
                planner.shared(written, || Checkpoint::open_folder(folder, written, files))
            }
        };
        checkpoint.map(Some)
    }
}
