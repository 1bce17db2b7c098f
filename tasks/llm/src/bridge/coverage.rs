//! `TARGET:tensors`: the check that the groups of a bridged model have read all of it.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_graph::{Finished, Graph, Node, NodeRef};

use super::group::Generated;
use super::model::Model;
use super::survey::Survey;
use crate::unread::Allowed;

/// By `model_type`, starts of the names of tensors that no answer in text depends on.
const UNUSED: &[(&str, &[&str])] = &[
    // The layers that draft several tokens at once.
    ("qwen3_5", &["mtp."]),
    ("qwen3_5_moe", &["mtp."]),
    // Speech and image generation.
    ("qwen2_5_omni", &["talker.", "token2wav.", "thinker.audio_tower.audio_bos_eos_token."]),
    ("janus", &["gen_aligner.", "gen_embed.", "gen_head.", "gen_vision_model."]),
    // Rotary frequencies, which follow from config.json.
    ("chatglm", &["transformer.rotary_pos_emb."]),
    // The pooling head of the vision tower that it started from.
    ("janus", &["vision_model.vision_tower.attn_pool."]),
    // The pooling head and the second position table of the vision tower that it started from.
    ("paddleocr_vl", &["visual.vision_model.head.", "visual.vision_model.embeddings.packing_"]),
];

/// Endings of the tensors that a tied model may hold a second copy of its embedding in.
const OUTPUTS: &[&str] = &["lm_head.weight", "output_layer.weight", "output.weight"];

/// Adds the check. It runs as soon as the last group is known, ahead of any compile that waits.
pub fn add(
    graph: &Graph,
    target: &str,
    model: Arc<Model>,
    survey: Arc<Survey>,
    groups: Vec<NodeRef>,
    allowed: Allowed,
) -> NodeRef {
    let id = format!("{target}:tensors");
    graph.then(id.clone(), groups.clone(), move |graph, done| {
        allowed.check(&model.name, unread(done, &groups, &model, &survey)?)?;
        Ok(graph
            .add(Node::new(id.clone(), "llm tensors checked", crate::logic::BRIDGE), |_| Ok(())))
    })
}

fn unread<'a>(
    done: &Finished,
    groups: &[NodeRef],
    model: &Model,
    survey: &'a Survey,
) -> Result<Vec<&'a str>> {
    let mut read: HashSet<_> = survey.reads.iter().chain(&survey.unneeded).cloned().collect();
    for &group in groups {
        read.extend(done.facts::<Generated>(group)?.reads);
    }
    let content = |name: &str| model.tensors.get(name).map(|tensor| tensor.blob());
    let is_copy = |name: &str| {
        OUTPUTS.iter().any(|end| name.ends_with(end))
            && match content(name) {
                Some(blob) => read.iter().any(|other| content(other) == Some(blob)),
                None => survey.copies.iter().any(|copy| copy == name),
            }
    };
    let unused = || UNUSED.iter().filter(|row| row.0 == survey.model_type).flat_map(|row| row.1);
    let matters = |name: &&str| {
        !read.contains(*name)
            && !is_copy(name)
            && !name.ends_with(".position_ids")
            && !unused().any(|start| name.starts_with(start))
    };
    Ok(survey.tensors.iter().map(String::as_str).filter(matters).collect())
}
