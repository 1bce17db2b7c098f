//! A checkpoint's tensors under the names that the family's class gives them.

use std::borrow::Cow;

use crate::checkpoint::Checkpoint;
use crate::native::config::Config;

/// What torch.compile, FSDP and activation checkpointing put anywhere into a name.
const WRAPPERS: &[&str] = &["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// What trainers put before a name, or leave out there.
const PREFIXES: &[&str] = &["module", "base_model", "model"];

/// The checkpoint without its trainer's prefixes, and with a tied matrix under the embedding's name.
pub fn standardised<'a>(stored: &'a Checkpoint, config: &Config) -> Cow<'a, Checkpoint> {
    let mut checkpoint = Cow::Borrowed(stored);
    for (name, tensor) in &stored.tensors {
        // A tensor whose name is taken keeps its own, and is then reported as unread.
        let standard = standard_name(name).filter(|name| !checkpoint.tensors.contains_key(name));
        if let Some(standard) = standard {
            let tensors = &mut checkpoint.to_mut().tensors;
            tensors.remove(name);
            tensors.insert(standard, tensor.clone());
        }
    }
    let embedding = format!("{}.weight", config.family.embedding);
    if config.tied
        && !checkpoint.tensors.contains_key(&embedding)
        && let Some(shared) = checkpoint.tensors.get(&format!("{}.weight", config.family.lm_head))
    {
        let shared = shared.clone();
        checkpoint.to_mut().tensors.insert(embedding, shared);
    }
    checkpoint
}

fn standard_name(name: &str) -> Option<String> {
    let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
    let parts: Vec<_> = parts.skip_while(|part| PREFIXES.contains(part)).collect();
    match *parts.first()? {
        "lm_head" => Some(parts.join(".")),
        "embed_tokens" | "layers" | "norm" => Some(format!("model.{}", parts.join("."))),
        _ => None,
    }
}
