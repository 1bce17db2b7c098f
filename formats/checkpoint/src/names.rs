//! Tensors' names without what trainers add to them.

/// What torch.compile, FSDP and activation checkpointing put anywhere into a name.
const WRAPPERS: &[&str] = &["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// What data parallelism and PEFT put before a name.
const PREFIXES: &[&str] = &["module.", "base_model.model."];

/// The name that the model's own class gives the tensor or module `stored`.
pub fn unwrapped(stored: &str) -> String {
    let parts: Vec<_> = stored.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
    let joined = parts.join(".");
    let mut name = joined.as_str();
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name.to_owned()
}
