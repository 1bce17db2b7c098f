//! A PEFT adapter, which holds changes to a model and no model: its files, the meaning of its tensors'
//! names, its settings, and the arithmetic of merging it.

pub mod merge;
mod settings;

use std::collections::BTreeSet;

pub use self::settings::Settings;

/// The file of an adapter's settings.
pub const CONFIG: &str = "adapter_config.json";
/// The file of an adapter's tensors.
pub const WEIGHTS: &str = "adapter_model.safetensors";
/// The next step for a user whose adapter cannot be merged here.
pub const HOW_TO_MERGE: &str = "merge the adapter with PEFT's merge_and_unload(), save the result \
                                in a new folder, and name that as the model";

/// Whether a file of this name is part of an adapter.
pub fn is_file(name: &str) -> bool {
    name == CONFIG || name.starts_with("adapter_model.")
}

/// Whether a folder with these files holds an adapter and no other weights.
pub fn is_alone(files: &BTreeSet<String>) -> bool {
    let has_weights = |file: &String| {
        !is_file(file) && (file.ends_with(".safetensors") || file.starts_with("pytorch_model"))
    };
    !files.iter().any(has_weights) && files.iter().any(|file| is_file(file))
}

/// What a tensor of an adapter is to its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// LoRA's A, which leads from the module's inputs to the rank.
    A,
    /// LoRA's B, which leads from the rank to the module's outputs.
    B,
    /// DoRA's length of each row.
    Magnitudes,
    /// It replaces the module's weight.
    Weight,
    /// It replaces the module's bias.
    Bias,
    /// The untrained original of a module that is saved whole.
    Original,
}

/// What follows a module's name in the name of each kind of tensor. Longer endings come first.
const ENDINGS: &[(&str, Role)] = &[
    (".lora_A.weight", Role::A),
    (".lora_B.weight", Role::B),
    (".lora_embedding_A", Role::A),
    (".lora_embedding_B", Role::B),
    (".lora_magnitude_vector.weight", Role::Magnitudes),
    (".lora_magnitude_vector", Role::Magnitudes),
    (".original_module.weight", Role::Original),
    (".original_module.bias", Role::Original),
    (".weight", Role::Weight),
    (".bias", Role::Bias),
];
/// The parts of a name that only say how PEFT wraps a module, and its default name for an adapter.
const WRAPPERS: &[&str] = &["base_layer", "modules_to_save", "default"];

/// The module that a tensor of an adapter belongs to, with any prefixes, and its role there.
pub fn role_of(tensor: &str) -> Option<(String, Role)> {
    let name =
        tensor.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".");
    ENDINGS.iter().find_map(|&(ending, role)| Some((name.strip_suffix(ending)?.to_owned(), role)))
}
