//! The rule that every tensor of a checkpoint must be used.
//!
//! A tensor that no piece reads is a part of the model that the bmodel lacks, so it stops the build.

use anyhow::{Result, bail};
use globset::{Glob, GlobSet, GlobSetBuilder};

use crate::checkpoint::Checkpoint;

/// Endings of tensors that hold nothing which the pieces lack.
const HARMLESS: &[&str] = &[
    // Rotary tables, which are computed from config.json.
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    // compressed-tensors: a matrix's shape, and scales for activations, which stay in 16 bits here.
    ".weight_shape",
    ".input_scale",
    ".input_zero_point",
    ".k_scale",
    ".v_scale",
];

/// Endings of tensors that every answer depends on, so that no pattern excuses them.
const ESSENTIAL: &[&str] =
    &["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"];

/// How many names a message lists.
const LISTED: usize = 8;

/// The patterns of `allow_unread`.
#[derive(Clone, Debug, Default)]
pub struct Allowed(GlobSet);

impl Allowed {
    /// Reads tensor names, in which `*` stands for any text.
    pub fn new(patterns: &[&str]) -> Result<Self> {
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            set.add(Glob::new(pattern)?);
        }
        Ok(Self(set.build()?))
    }

    /// Fails if one of the `unread` tensors of the model `name` is neither harmless nor allowed.
    pub fn check<'a>(&self, name: &str, unread: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let ends_in = |tensor: &str, ends: &[&str]| ends.iter().any(|end| tensor.ends_with(end));
        let matters = |tensor: &&str| {
            ends_in(tensor, ESSENTIAL) || !(ends_in(tensor, HARMLESS) || self.0.is_match(tensor))
        };
        let unread: Vec<_> = unread.into_iter().filter(matters).collect();
        let Some(first) = unread.first() else { return Ok(()) };
        let mut list = unread[..unread.len().min(LISTED)].join(", ");
        if unread.len() > LISTED {
            list += &format!(" and {} more", unread.len() - LISTED);
        }
        let noun = if unread.len() == 1 { "tensor" } else { "tensors" };
        let advice = if unread.iter().any(|tensor| ends_in(tensor, ESSENTIAL)) {
            "use the model's safetensors checkpoint, whose rope settings are carried out".to_owned()
        } else if first.ends_with("lm_head.weight") {
            "it differs from the embedding, so set `tie_word_embeddings` to false in config.json"
                .to_owned()
        } else if first.ends_with("_proj.bias") {
            "config.json calls for no such bias, so transformers does not use it either: turn on \
             `attention_bias` or `mlp_bias` there if the family has them, or add allow_unread = \
             [\"*_proj.bias\"] for the model without it"
                .to_owned()
        } else {
            format!(
                "if it is not needed, add allow_unread = [{first:?}], where * stands for any text"
            )
        };
        bail!(
            "no piece reads the {noun} {list} of {name}, so the bmodel would not be that model; {advice}"
        )
    }
}

/// Whether `copy` is the same tensor as `original`, as a tied lm_head may be saved.
pub fn is_copy(checkpoint: &Checkpoint, copy: &str, original: &str) -> bool {
    let content = |name| checkpoint.tensors.get(name).map(|tensor| (tensor.dtype, tensor.digest()));
    content(copy) == content(original)
}
