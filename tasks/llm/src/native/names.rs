//! A checkpoint's tensors under the names that upstream's converter gives them for the family.

use std::borrow::Cow;

use mlkiln_checkpoint::names::unwrapped;

use crate::checkpoint::Checkpoint;
use crate::native::family::Family;
use crate::native::language;

/// What trainers put before a name, or leave out there.
const PREFIXES: &[&str] = &["module", "base_model", "model"];
/// What transformers, since 4.52, puts before the language half of a vision model.
const LANGUAGE_HALF: &str = "language_model";
/// The module of a vision tower.
const TOWER: &str = "visual";

/// The checkpoint without its trainer's prefixes, and with a tied matrix under the embedding's name.
pub fn standardised<'a>(stored: &'a Checkpoint, family: &Family) -> Cow<'a, Checkpoint> {
    let mut checkpoint = Cow::Borrowed(stored);
    for (name, tensor) in &stored.tensors {
        // A tensor whose name is taken keeps its own, and is then reported as unread.
        let standard =
            standard_name(name, family).filter(|name| !checkpoint.tensors.contains_key(name));
        if let Some(standard) = standard {
            let tensors = &mut checkpoint.to_mut().tensors;
            tensors.remove(name);
            tensors.insert(standard, tensor.clone());
        }
    }
    let embedding = format!("{}.weight", family.embedding);
    if language::is_on(&stored.config, "tie_word_embeddings")
        && !checkpoint.tensors.contains_key(&embedding)
        && let Some(shared) = checkpoint.tensors.get(&format!("{}.weight", family.lm_head))
    {
        let shared = shared.clone();
        checkpoint.to_mut().tensors.insert(embedding, shared);
    }
    checkpoint
}

/// The name of a tensor or a module in the nets of `family`, if it can be one of its own.
pub fn standard_name(stored: &str, family: &Family) -> Option<String> {
    let name = unwrapped(stored);
    let is_prefix = |part: &&str| {
        PREFIXES.contains(part) || (family.vision.is_some() && *part == LANGUAGE_HALF)
    };
    let parts: Vec<_> = name.split('.').skip_while(is_prefix).collect();
    let (first, rest) = parts.split_first()?;
    let start = match *first {
        "lm_head" => family.lm_head,
        "embed_tokens" => family.embedding,
        "layers" => family.layers,
        "norm" => family.final_norm,
        TOWER => family.vision?.path,
        _ => return None,
    };
    Some([&[start], rest].concat().join("."))
}

/// Whether the tensor `name`, in any of its spellings, belongs to a vision tower.
pub fn is_of_tower(name: &str) -> bool {
    name.split('.').any(|part| part == TOWER)
}
