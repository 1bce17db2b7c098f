//! The `:template` node: what the compiler makes of one shape of piece, without the weights.

mod candidates;
mod compiled;
mod probe;
mod proof;
mod shape;

use anyhow::{Context, Result};
use mlkiln_cache::Digest;
use mlkiln_graph::{Graph, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};

use self::compiled::Compiled;
use self::proof::{Discovery, discover, reproduces};
pub(crate) use self::shape::Shape;
use crate::bmodel::{self, Section};
use crate::compile::Compile;
use crate::paths::{BMODEL, CONSTANTS, IO_CONFIG, LAYOUT, file};

/// The facts of a `:template` node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// The packer has reproduced the compiler's section. The digest stands for all that packing reads
    /// besides the values of the weights.
    Proven(Digest),
    /// Why pieces of this shape are compiled.
    Declined(String),
}

/// Adds the node `id`, which compiles `shape` with probe weights. It has outputs only if its
/// [`Verdict`] is that the packer reproduces the result.
pub(crate) fn add(graph: &Graph, id: String, shape: Shape, compile: Compile) -> Result<NodeRef> {
    let node = shape.declare(compile.declare(new_node(id)))?;
    Ok(graph.add(node, move |run| {
        run.set_method("compiled");
        let verdict = prove(run, &shape, &compile)?;
        run.set_facts(&verdict)
    }))
}

/// Adds the node `id`, which only says why its pieces have no template.
pub(crate) fn add_declined(graph: &Graph, id: String, reason: String) -> NodeRef {
    let node = new_node(id).setting("declined", &reason);
    graph.add(node, move |run| run.set_facts(&Verdict::Declined(reason.clone())))
}

fn new_node(id: String) -> Node {
    Node::new(id, "tpu template", crate::logic::TEMPLATE).setting("link", true)
}

fn prove(run: &mut Run, shape: &Shape, compile: &Compile) -> Result<Verdict> {
    let declined = |reason: &str| Ok(Verdict::Declined(reason.into()));
    let store = run.store().clone();
    let piece = shape.with_probes(0);
    let workspace = compile.run(run, &piece)?;
    let path = workspace.path(file::BMODEL);
    let Some(compiled) = Compiled::open(&path, &piece.module)? else {
        return declined("its bmodel is not one net with one section of weights");
    };
    if compiled.names_the_layer(&piece.module)? {
        return declined("its commands hold the number of the layer");
    }
    let found = match discover(&store, &piece.tensors, &piece.deploy, &compiled)? {
        Discovery::Found(found) => found,
        Discovery::UnknownForm { weight } => {
            return declined(&format!(
                "the compiler stores {weight} in a form that the packer does not know"
            ));
        }
    };
    if !reproduces(&store, &piece.tensors, &found, &compiled)? {
        return declined("the packer does not reproduce this compiler's weights bit for bit");
    }
    if found.has_unmatched_tensors {
        let second = shape.with_probes(1);
        let workspace = compile.run(run, &second)?;
        let compiled = Compiled::open(&workspace.path(file::BMODEL), &second.module)?
            .context("two probes gave bmodels of other forms")?;
        if !reproduces(&store, &second.tensors, &found, &compiled)? {
            return declined(
                "the compiler derives a tensor from the weights that the packer does not know",
            );
        }
    }

    let weights = Some(compiled.coefficients);
    let mut root = bmodel::import_sections(&store, &compiled.bmodel, &path, weights)?;
    root.set_coefficients(Section::default(), &[]);
    run.output(BMODEL, bmodel::save(&store, root)?)?;
    run.output_bytes(LAYOUT, serde_json::to_vec(&found.layout)?)?;
    run.output_bytes(CONSTANTS, &found.constants)?;
    if piece.deploy.save_io_alone_config {
        run.keep(&workspace, IO_CONFIG)?;
    }
    let weights = piece.module.weights.iter();
    let declared: Vec<_> =
        weights.map(|weight| (weight.matrix(), weight.dtype, weight.is_probed())).collect();
    let packing = (&found.layout, Digest::of(&found.constants), declared);
    Ok(Verdict::Proven(Digest::of_value("layout", &packing)))
}
