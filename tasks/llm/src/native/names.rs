//! A checkpoint's tensors under the names that the family's class gives them.

use std::borrow::Cow;

use mlkiln_checkpoint::names::unwrapped;

use crate::checkpoint::Checkpoint;
use crate::native::family::Family;

/// What trainers put before a name, or leave out there.
const PREFIXES: &[&str] = &["module", "base_model", "model"];

/// The checkpoint without its trainer's prefixes, and with a tied matrix under the embedding's name.
pub fn standardised<'a>(stored: &'a Checkpoint, family: &Family) -> Cow<'a, Checkpoint> {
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
    let embedding = format!("{}.weight", family.embedding);
    if stored.config.get("tie_word_embeddings").is_some_and(|tied| tied == true)
        && !checkpoint.tensors.contains_key(&embedding)
        && let Some(shared) = checkpoint.tensors.get(&format!("{}.weight", family.lm_head))
    {
        let shared = shared.clone();
        checkpoint.to_mut().tensors.insert(embedding, shared);
    }
    checkpoint
}

/// The name that a native family's class gives a tensor or a module, if it can be one of its own.
pub fn standard_name(stored: &str) -> Option<String> {
    let name = unwrapped(stored);
    let parts: Vec<_> = name.split('.').skip_while(|part| PREFIXES.contains(part)).collect();
    match *parts.first()? {
        "lm_head" => Some(parts.join(".")),
        "embed_tokens" | "layers" | "norm" => Some(format!("model.{}", parts.join("."))),
        _ => None,
    }
}
