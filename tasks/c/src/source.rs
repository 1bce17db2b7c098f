//! The node that generates a model's C.

use mlkiln_codegen::{Options, Profile, generate};
use mlkiln_graph::{Estimate, Graph, Input, Node, NodeRef};
use mlkiln_stablehlo::Diagnostics;

use crate::coral::Memories;

/// A first guess, for a model like ResNet-18.
const ESTIMATE: Estimate = Estimate { seconds: 0.5, memory: 256 << 20, disk: 0 };

/// Adds `NAME:source`, whose facts are the [`Interface`](mlkiln_codegen::Interface).
/// `shown` is the model's name in messages.
pub fn add(
    graph: &Graph,
    model: Input,
    shown: String,
    mut options: Options,
    memories: Memories,
) -> NodeRef {
    let mut node = Node::new(format!("{}:source", options.name), "c source", crate::logic::SOURCE)
        .estimate(ESTIMATE)
        .input("model", &model)
        .setting("name", &options.name)
        .setting("symbol_prefix", options.symbol())
        .setting("input names", format!("{:?}", options.names.inputs))
        .setting("output names", format!("{:?}", options.names.outputs))
        .setting("profile", options.profile)
        .setting("weights", format!("{:?}", options.weights).to_lowercase())
        .setting("entry", options.entry.as_deref().unwrap_or_default());
    if options.profile == Profile::Coral {
        node = node.setting("memory", memories.name);
        options.code_memory = memories.code;
    }
    graph.add(node, move |run| {
        let generated = generate(run.read_input(&model)?, &options).map_err(|error| match error
            .downcast()
        {
            Ok(Diagnostics { list, .. }) => Diagnostics { file: Some(shown.clone()), list }.into(),
            Err(other) => other,
        })?;
        if options.profile == Profile::Coral {
            memories.admit(&generated.interface)?;
        }
        generated.files.iter().try_for_each(|(name, bytes)| run.output_bytes(name, bytes))?;
        run.set_facts(&generated.interface)
    })
}
