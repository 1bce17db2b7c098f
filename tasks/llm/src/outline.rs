//! A model's configuration, read without its weights, which need not be there.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use mlkiln_checkpoint::json::{self, CONFIG};
use mlkiln_checkpoint::quantize_config;
use mlkiln_plan::{Planner, Settings};
use serde_json::{Map, Value};

use crate::location::Location;
use crate::options::Options;

/// The name of a target's config.json for messages, and its contents with the settings that a
/// quantiser kept in a file of its own. From the hub, only those two files are fetched.
pub fn read_config(
    planner: &Planner,
    settings: &Settings,
    options: &Options,
) -> Result<(String, Map<String, Value>)> {
    let model = options.model.trim_end_matches('/');
    let location = Location::find(planner, settings, &options.model)?;
    let find = |name: &str| -> Result<Option<PathBuf>> {
        match &location {
            Location::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Location::Hub(snapshot) => snapshot.file(name).map(|file| file.fetch()).transpose(),
            Location::Gguf(_) => {
                bail!("a GGUF file has no {CONFIG}; add `--emulator` to measure it")
            }
        }
    };
    let read = |name: &str| -> Result<Option<Map<String, Value>>> {
        let Some(path) = find(name)? else { return Ok(None) };
        let file = planner.files().open(&path)?;
        let parsed = json::parse(|range| file.read(range), file.size());
        parsed.map(Some).with_context(|| format!("cannot use {model}/{name}"))
    };
    let mut config = read(CONFIG)?
        .with_context(|| format!("{model} has no {CONFIG}, so it is not a Hugging Face model"))?;
    for (name, method) in quantize_config::FILES {
        if let Some(stated) = read(name)? {
            quantize_config::merge(&mut config, stated, method)
                .with_context(|| format!("cannot use {model}/{name}"))?;
            break;
        }
    }
    Ok((format!("{model}/{CONFIG}"), config))
}
