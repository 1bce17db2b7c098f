//! The `:weights` node, which packs the weights of a piece into the layout of its template.

use std::io::{self, Write};

use anyhow::Result;
use mlkiln_cache::{BlobWriter, Digest};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};

use super::check_code::CheckCode;
use super::layout::Layout;
use super::packer::{NeedsCompiler, Packer};
use crate::paths::{COEFFICIENTS, CONSTANTS, LAYOUT};
use crate::tensor::Tensor;

/// The time to read, pack, hash and store one element. `cargo bench --bench llm` measures packing.
pub(crate) const SECONDS_PER_ELEMENT: f32 = 3e-9;
/// The size of a packed element in the 16-bit modes, which is more than in the quantised ones.
const BYTES_PER_ELEMENT: u64 = 2;

/// The facts of a `:weights` node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Packed {
    /// The section has this size without padding, and this check code.
    Section { size: u64, check_code: [u8; 32] },
    /// The weight with this index needs the compiler.
    NeedsCompiler { weight: usize, reason: String },
}

/// The weights of one piece, and where they go.
pub(crate) struct Packing {
    /// The node whose outputs are the layout and the constants.
    pub template: NodeRef,
    /// Stands for all that is read of `template`, so that templates with one layout share the node.
    pub layout: Digest,
    pub tensors: Vec<Tensor>,
    /// Leaves a piece with a constant tensor to the compiler, which might fold that tensor away.
    pub refuse_constant_tensors: bool,
}

impl Packing {
    /// Equal for two pieces that can share one node. Weights count by position and not by name, so
    /// a tied lm_head shares the node of the embedding.
    pub fn identity(&self) -> Digest {
        let values: Vec<_> = self.tensors.iter().map(|tensor| tensor.weight.digest()).collect();
        Digest::of_value("weights", &(self.layout, values))
    }

    /// Adds the node `id`, whose facts are [`Packed`].
    pub fn add(self, graph: &Graph, id: String) -> NodeRef {
        let mut node = Node::new(id, "tpu weights", crate::logic::PACKER)
            .setting("refuse_constant_tensors", self.refuse_constant_tensors)
            .digest("layout", self.layout)
            .needs(self.template);
        for (index, tensor) in self.tensors.iter().enumerate() {
            node = node.digest(format!("weight {index}"), tensor.weight.digest());
        }
        graph.add(node.estimate(self.estimate()), move |run| self.pack(run))
    }

    fn estimate(&self) -> Estimate {
        let counts = || self.tensors.iter().map(|tensor| tensor.declared.count() as u64);
        let elements: u64 = counts().sum();
        Estimate {
            seconds: SECONDS_PER_ELEMENT * elements as f32,
            memory: BYTES_PER_ELEMENT * counts().max().unwrap_or(0),
            disk: BYTES_PER_ELEMENT * elements,
        }
    }

    fn pack(&self, run: &mut Run) -> Result<()> {
        let layout: Layout = serde_json::from_slice(&run.read(self.template, LAYOUT)?)?;
        let constants = run.read(self.template, CONSTANTS)?;
        let mut sink =
            CheckCodeWriter { blob: run.store().writer()?, check_code: CheckCode::new() };
        let mut packer = Packer::new(run.store(), &self.tensors, self.refuse_constant_tensors);
        if let Err(error) = packer.write(&layout, &constants, &mut sink) {
            let NeedsCompiler { weight, reason } = error.downcast()?;
            return run.set_facts(&Packed::NeedsCompiler { weight, reason: reason.to_owned() });
        }
        sink.blob.write_all(mlkiln_bmodel::padding(layout.size))?;
        run.output(COEFFICIENTS, sink.blob.finish()?)?;
        let check_code = sink.check_code.finish();
        run.set_facts(&Packed::Section { size: layout.size, check_code })
    }
}

/// Stores a section while it computes the check code that the runtime tells sections apart by.
struct CheckCodeWriter {
    blob: BlobWriter,
    check_code: CheckCode,
}

impl Write for CheckCodeWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        mlkiln_exec::check_interrupt().map_err(io::Error::other)?;
        self.blob.write_all(bytes)?;
        self.check_code.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.blob.flush()
    }
}
