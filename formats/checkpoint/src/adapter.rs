//! The files of a PEFT adapter, which holds changes to a model and no model.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

/// The next step for a user who has an adapter.
pub const HOW_TO_MERGE: &str = "merge the adapter with PEFT's merge_and_unload(), save the result \
                                in a new folder, and name that as the model";

/// Whether a file of this name is part of an adapter.
pub fn is_file(name: &str) -> bool {
    name == "adapter_config.json" || name.starts_with("adapter_model.")
}

/// Fails if the folder `name`, which has these files, holds an adapter and no other weights.
pub fn refuse_alone(name: &str, files: &BTreeSet<String>) -> Result<()> {
    let has_weights = |file: &String| {
        !is_file(file) && (file.ends_with(".safetensors") || file.starts_with("pytorch_model"))
    };
    ensure!(
        files.iter().any(has_weights) || !files.iter().any(|file| is_file(file)),
        "{name} holds only an adapter, and not the model that it changes; {HOW_TO_MERGE}"
    );
    Ok(())
}
