//! The `:weights` node, which packs the weights of a piece into the layout of its template.

use std::io::{self, Write};

use anyhow::Result;
use mlkiln_cache::{Blob, Content, Digest, write_behind};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};

use super::check_code::CheckCode;
use super::division::Division;
use super::layout::Layout;
use super::packer::{NeedsCompiler, Packer};
use crate::paths::{COEFFICIENTS, CONSTANTS, LAYOUT};
use crate::section::{Section, SectionWriter};
use crate::tensor::Tensor;

/// The time to read, pack, hash and store one element. `cargo bench --bench llm` measures packing.
pub(crate) const SECONDS_PER_ELEMENT: f32 = 3e-9;
/// The size of a packed element in the 16-bit modes, which is more than in the quantised ones.
const BYTES_PER_ELEMENT: u64 = 2;
/// A section of so many bytes, such as a vision tower's, would keep a build waiting for one thread
/// after all layers are packed. It gets two.
const LARGE_SECTION: u64 = 256 << 20;
/// So many chunks keep the second thread busy while the first reads a whole matrix.
const WAITING_CHUNKS: usize = 256;

/// What came of packing. The facts of a `:weights` node are a `Packed<CheckCode>`, with the state of
/// the check code after the bytes that it packed.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Packed<T> {
    Done(T),
    /// The weight with this index needs the compiler.
    NeedsCompiler {
        weight: usize,
        reason: String,
    },
}

/// The weights of one piece, and where they go.
pub(crate) struct Packing {
    /// The node whose outputs are the layout and the constants.
    pub template: NodeRef,
    pub division: Division,
    pub tensors: Vec<Tensor>,
    /// Leaves a piece with a constant tensor to the compiler, which might fold that tensor away.
    pub refuse_constant_tensors: bool,
}

impl Packing {
    /// Equal for two pieces that can share one node. Weights count by position and not by name, so
    /// a tied lm_head shares the node of the embedding.
    pub fn identity(&self) -> Digest {
        let values: Vec<_> = self.shared().map(|(_, tensor)| tensor.weight.digest()).collect();
        Digest::of_value("weights", &(self.division.shared_layout, values))
    }

    /// Adds the node `id`, which packs all but the section's last tables.
    pub fn add(self, graph: &Graph, id: String) -> NodeRef {
        let mut node = Node::new(id, "tpu weights", crate::logic::PACKER)
            .setting("refuse_constant_tensors", self.refuse_constant_tensors)
            .digest("layout", self.division.shared_layout)
            .needs(self.template);
        for (index, tensor) in self.shared() {
            node = node.digest(format!("weight {index}"), tensor.weight.digest());
        }
        graph.add(node.estimate(self.estimate()), move |run| {
            let mut check_code = CheckCode::new();
            let shared = self.layout(run)?.between(0, self.division.shared_size);
            let packed = match self.pack(run, &shared, 0, &mut check_code)? {
                Packed::Done(blobs) => {
                    run.output(COEFFICIENTS, Content::new(blobs))?;
                    Packed::Done(check_code)
                }
                Packed::NeedsCompiler { weight, reason } => {
                    Packed::NeedsCompiler { weight, reason }
                }
            };
            run.set_facts(&packed)
        })
    }

    /// The whole section and its check code: what the node `weights` has packed, and the tables.
    /// None of that node's bytes is read.
    pub fn complete(&self, run: &Run, weights: NodeRef) -> Result<Packed<(Section, [u8; 32])>> {
        let mut check_code: CheckCode = match run.facts(weights)? {
            Packed::Done(check_code) => check_code,
            Packed::NeedsCompiler { weight, reason } => {
                return Ok(Packed::NeedsCompiler { weight, reason });
            }
        };
        let layout = self.layout(run)?;
        let start = self.division.shared_size;
        Ok(match self.pack(run, &layout.between(start, layout.size), start, &mut check_code)? {
            Packed::Done(tables) => {
                let blobs = [&run.content(weights, COEFFICIENTS)?.sections[..], &tables].concat();
                Packed::Done((Section { blobs, size: layout.size }, check_code.finish()))
            }
            Packed::NeedsCompiler { weight, reason } => Packed::NeedsCompiler { weight, reason },
        })
    }

    /// The weights that the node reads, with their indices.
    fn shared(&self) -> impl Iterator<Item = (usize, &Tensor)> {
        self.tensors.iter().enumerate().filter(|(index, _)| !self.division.tables.contains(index))
    }

    fn estimate(&self) -> Estimate {
        let counts = || self.shared().map(|(_, tensor)| tensor.declared.count() as u64);
        let elements: u64 = counts().sum();
        Estimate {
            seconds: SECONDS_PER_ELEMENT * elements as f32,
            memory: BYTES_PER_ELEMENT * counts().max().unwrap_or(0),
            disk: BYTES_PER_ELEMENT * elements,
        }
    }

    fn layout(&self, run: &Run) -> Result<Layout> {
        Ok(serde_json::from_slice(&run.read(self.template, LAYOUT)?)?)
    }

    /// Stores the `part` of the section that starts at the offset `start`, and adds it to `check_code`.
    fn pack(
        &self,
        run: &Run,
        part: &Layout,
        start: u64,
        check_code: &mut CheckCode,
    ) -> Result<Packed<Vec<Blob>>> {
        let constants = run.read(self.template, CONSTANTS)?;
        let section = SectionWriter::new(run.store(), &self.division.boundaries, start);
        let mut sink = CheckCodeWriter { section, check_code };
        let mut packer = Packer::new(run.store(), &self.tensors, self.refuse_constant_tensors);
        let mut write = |sink: &mut dyn Write| packer.write(part, &constants, sink);
        let written = if part.size < LARGE_SECTION {
            write(&mut sink)
        } else {
            write_behind(&mut sink, WAITING_CHUNKS, write)
        };
        if let Err(error) = written {
            let NeedsCompiler { weight, reason } = error.downcast()?;
            return Ok(Packed::NeedsCompiler { weight, reason: reason.to_owned() });
        }
        Ok(Packed::Done(sink.section.finish()?))
    }
}

/// Stores a section while it computes the check code that the runtime tells sections apart by.
struct CheckCodeWriter<'a> {
    section: SectionWriter<'a>,
    check_code: &'a mut CheckCode,
}

impl Write for CheckCodeWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        mlkiln_exec::check_interrupt().map_err(io::Error::other)?;
        self.section.write_all(bytes)?;
        self.check_code.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.section.flush()
    }
}
