//! The biases that a checkpoint stores though its config.json calls for none.

use mlkiln_cache::Digest;

use crate::checkpoint::{Checkpoint, Tensor};
use crate::native::family::Family;
use crate::native::{language, names};

/// Far above the bytes of any bias that fits its matrix.
const MAX_BYTES: u64 = 1 << 26;

/// The names of the biases that transformers would not use. One that is all zeros, as GPTQ's packers
/// write for every matrix, changes nothing and is not among them.
pub fn stray_biases(checkpoint: &Checkpoint, family: &Family) -> Vec<String> {
    let is_on = |key| family.bias_keys.contains(&key) && language::is_on(&checkpoint.config, key);
    let roles = [
        (
            &[family.query, family.key, family.value][..],
            family.always_biased || is_on("attention_bias"),
        ),
        (&[family.output], is_on("attention_bias")),
        (&[family.gate, family.up, family.down], is_on("mlp_bias")),
    ];
    let is_unused = |module: &str| {
        roles
            .iter()
            .any(|(roles, is_used)| !is_used && roles.iter().any(|role| module.ends_with(role)))
    };
    let is_zero = |Tensor { source, .. }: &Tensor| {
        source.size() <= MAX_BYTES && source.digest() == Digest::of(vec![0; source.size() as usize])
    };
    let stray = checkpoint.tensors.iter().filter(|(name, tensor)| {
        name.strip_suffix(".bias").is_some_and(is_unused)
            && !names::is_of_tower(name)
            && !is_zero(tensor)
    });
    stray.map(|(name, _)| name.clone()).collect()
}
