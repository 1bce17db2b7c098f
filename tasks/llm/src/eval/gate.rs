//! The `:gate` node, which fails if a target's figures miss its limits.

use mlkiln_graph::{Graph, Node, NodeRef};
use mlkiln_plan::Settings;
use mlkiln_plan::figures::Limit;

use super::measure::Measurement;

/// Adds `TARGET:gate`. It follows the node of the `figures`, so a new limit measures nothing again.
pub fn add(graph: &Graph, settings: &Settings, figures: NodeRef, limits: Vec<Limit>) -> NodeRef {
    let node = Node::new(format!("{}:gate", settings.name()), "llm gate", crate::logic::EVAL);
    let node = limits.iter().fold(node, |node, limit| node.setting(limit.key, limit.bound));
    let advice = advice(settings);
    graph.add(node.facts_of("the figures", figures), move |run| {
        Limit::check_all(&limits, &run.facts::<Measurement>(figures)?.provenance.eval, &advice)
    })
}

/// What may bring a target with these `settings` within its limits.
fn advice(settings: &Settings) -> String {
    let worst =
        format!("the layers that `mlkiln eval {} --layers` shows to be worst", settings.name());
    let calibration = if settings.has("calibration_text") {
        "a `calibration_text` more like `eval.text`"
    } else {
        "`calibration_text`"
    };
    match settings.text("quantize") {
        Some("auto") => {
            "try a checkpoint with more bits, or the float one with `calibration_text` \
                         and `quantize_pieces`"
                .to_owned()
        }
        _ => format!(
            "try {calibration}, `quantize_pieces` with more bits for {worst}, or a `quantize` with more bits"
        ),
    }
}
