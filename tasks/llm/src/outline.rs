//! A model's configuration, read without its weights, which need not be there.

use anyhow::{Context, Result, bail};
use mlkiln_plan::{Planner, Settings};
use serde_json::{Map, Value};

use crate::checkpoint::Checkpoint;
use crate::location::Finder;
use crate::options::Options;
use crate::{gguf_preview, reader};

/// The name of a target's config.json for messages, and its contents with the settings that a
/// quantiser kept in a file of its own. From the hub, only those two files are fetched, or a GGUF
/// file's header. `options` get what such a header decides.
pub fn read_config(
    planner: &Planner,
    settings: &Settings,
    options: &mut Options,
) -> Result<(String, Map<String, Value>)> {
    let location = Finder { planner, settings }.find("model")?.context("`model` is not set")?;
    let checkpoint = match &location.gguf {
        None => Checkpoint::open_settings(&location.directory)?,
        Some(file) => {
            let gguf = gguf_preview::open(planner, &location, file, &location.written)?;
            if let Some(obstacle) = gguf.obstacle() {
                bail!("there is no estimate for {obstacle}; add `--emulator` to measure it");
            }
            reader::follow_gguf(options, &gguf);
            gguf.checkpoint()?
        }
    };
    Ok((checkpoint.config_name(), checkpoint.config))
}
