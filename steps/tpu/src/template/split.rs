//! The `:layout` node: where the weights lie in a piece whose matrices the compiler splits.
//!
//! The rows of a quantised matrix are dealt out to the chip's lanes. If its outputs are no multiple
//! of them, as with a vocabulary of 32,001 tokens, the last few become a 16-bit matrix of their own.
//! Such a piece is not linked, so this layout serves only to read its weights back.

use anyhow::{Result, bail};
use mlkiln_cache::Store;
use mlkiln_graph::{Graph, Node, NodeRef, Run};

use super::compiled::Compiled;
use super::proof::{Unproven, discover, reproduces};
use super::shape::Shape;
use crate::compile::{Compile, estimate};
use crate::module::DeclaredWeight;
use crate::paths::{LAYOUT, file};
use crate::tensor::Tensor;
use crate::weight::Weight;

/// The output that says, as a JSON number, what the outputs of a split matrix are a multiple of.
pub(crate) const MULTIPLE: &str = "multiple.json";
/// The lanes of a chip, or of all its cores together.
const MULTIPLES: [usize; 6] = [64, 32, 16, 128, 256, 512];

/// A module's weights as the compiler splits them.
pub(crate) struct Split {
    /// The module's weights, of which some have lost their last outputs, and then those rests.
    pub weights: Vec<DeclaredWeight>,
    /// The index of the weight that each rest belongs to.
    owners: Vec<usize>,
}

impl Split {
    /// Cuts the outputs of each linear among `weights` down to a `multiple`. One cuts nothing.
    pub fn of(weights: &[DeclaredWeight], multiple: usize) -> Self {
        let mut split = Self { weights: weights.to_vec(), owners: Vec::new() };
        for (index, weight) in weights.iter().enumerate().filter(|(_, weight)| weight.is_linear()) {
            let (inputs, outputs) = weight.matrix();
            let rest = outputs % multiple;
            if rest > 0 && rest < outputs {
                split.weights[index].shape = vec![inputs, outputs - rest];
                split.weights.push(DeclaredWeight { shape: vec![inputs, rest], ..weight.clone() });
                split.owners.push(index);
            }
        }
        split
    }

    /// The index of the rest of the weight at `index`, if it has one.
    pub fn rest_of(&self, index: usize) -> Option<usize> {
        let position = self.owners.iter().position(|owner| *owner == index)?;
        Some(self.weights.len() - self.owners.len() + position)
    }

    /// A tensor for each of the weights, from the module's `whole` ones.
    fn tensors(&self, store: &Store, whole: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut tensors = whole.to_vec();
        for (&owner, rest) in self.owners.iter().zip(&self.weights[whole.len()..]) {
            let dtype = whole[owner].dtype();
            let mut by_output = Vec::new();
            whole[owner].read(store, true, 1, &mut |chunk| {
                by_output.extend_from_slice(chunk);
                Ok(true)
            })?;
            let (first, last) = by_output.split_at(self.weights[owner].count() * dtype.size());
            let tensor = |declared: &DeclaredWeight, bytes: &[u8]| Tensor {
                declared: declared.clone(),
                weight: Weight::bytes(&declared.name, dtype, bytes).transposed(),
            };
            tensors[owner] = tensor(&self.weights[owner], first);
            tensors.push(tensor(rest, last));
        }
        Ok(tensors)
    }
}

/// Adds the node `id`, whose outputs are [`LAYOUT`] and [`MULTIPLE`]. If `shape` is not of this kind,
/// it fails with the `reason` for which the shape has no template.
pub(crate) fn add(
    graph: &Graph,
    id: String,
    shape: Shape,
    compile: Compile,
    reason: String,
) -> Result<NodeRef> {
    let node =
        shape.declare(compile.declare(Node::new(id, "tpu layout", crate::logic::TEMPLATE)))?;
    Ok(graph.add(node.estimate(estimate(shape.elements())), move |run| {
        if !find(run, &shape, &compile)? {
            bail!(
                "cannot read this piece's weights back out of its bmodel, because {reason}; \
                 give the piece a 16-bit mode, or check it with `mlkiln verify`"
            );
        }
        Ok(())
    }))
}

/// Compiles `shape` with probes, and gives the node its outputs if some split reproduces the result.
fn find(run: &mut Run, shape: &Shape, compile: &Compile) -> Result<bool> {
    let store = run.store().clone();
    let piece = shape.with_probes(0);
    let workspace = compile.run(run, &piece)?;
    let Some(compiled) = Compiled::open(&workspace.path(file::BMODEL), &piece.module, None)? else {
        return Ok(false);
    };
    for multiple in MULTIPLES {
        let tensors = Split::of(&piece.module.weights, multiple).tensors(&store, &piece.tensors)?;
        let found = match discover(&store, &tensors, &piece.deploy, &compiled) {
            Err(error) if error.is::<Unproven>() => continue,
            found => found?,
        };
        if reproduces(&store, &tensors, &found, &compiled)? {
            run.output_bytes(LAYOUT, serde_json::to_vec(&found.layout)?)?;
            run.output_bytes(MULTIPLE, multiple.to_string())?;
            return Ok(true);
        }
    }
    Ok(false)
}
