//! Linking: a piece's bmodel as the template of its shape, with its own name and weights.
//!
//! ```text
//! PIECE:mlir -> PIECE:template -> PIECE:weights -> PIECE:bmodel
//! ```
//!
//! The two nodes in the middle are shared by all pieces that need the same, and are looked at only
//! if a `:bmodel` node has to run. They are not in its key, because they cannot change its result:
//! whenever either declines, that node runs the real compiler.

mod candidates;
mod probe;
mod proof;
mod template;

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::{BlobWriter, Digest};
use mlkiln_graph::{Estimate, Finished, Graph, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub(crate) use self::probe::{Probe, is_probed};
use self::template::{CONSTANTS, LAYOUT, Shape, Verdict};
use crate::bmodel::{self, Section};
use crate::compile::Unit;
use crate::compiler::{BMODEL, Compiler, IO_CONFIG, Piece};
use crate::pack::layout::Layout;
use crate::pack::{Packer, Steers};
use crate::tensor::Tensor;

/// The toolchain whose steering weights have been searched for. Any other must pass the same proof,
/// and gets constant tensors compiled as well.
pub(crate) const TESTED_VERSION: &str = "1.30.2";
/// The output of a `:weights` node.
const COEFFICIENTS: &str = "coefficients";

/// The facts of a `:weights` node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Packed {
    /// The section has this size without padding, and this SHA-256.
    Section { size: u64, check_code: [u8; 32] },
    /// The weight with this index needs the compiler.
    Steers { weight: usize, reason: String },
}

/// The nodes from which one piece is linked.
pub(crate) struct Linker {
    template: NodeRef,
    weights: NodeRef,
}

impl Linker {
    pub fn add(compiler: &Arc<Compiler>, graph: &Graph, target: &str, piece: &Arc<Piece>) -> Self {
        let context = Arc::new(PieceOf {
            compiler: compiler.clone(),
            target: target.to_owned(),
            piece: piece.clone(),
        });
        let template = graph.then(context.id("template"), piece.producers(), {
            let context = context.clone();
            move |graph, finished| context.add_template(graph, finished)
        });
        let after = piece.producers().into_iter().chain([template]);
        let weights = graph.then(context.id("weights"), after, move |graph, finished| {
            context.add_weights(graph, finished, template)
        });
        Self { template, weights }
    }

    /// Its template and its packed weights.
    pub fn nodes(&self) -> [NodeRef; 2] {
        [self.template, self.weights]
    }

    /// Adds what linking needs to a piece's node.
    pub fn declare(&self, node: Node) -> Node {
        node.setting("link", true).needs(self.template).needs(self.weights)
    }

    /// Gives the node its outputs, or says why the piece must be compiled and returns false.
    pub fn link(&self, run: &mut Run, unit: &Unit) -> Result<bool> {
        let reason = match run.facts(self.template)? {
            Verdict::Declined(reason) => reason,
            Verdict::Proven(_) => match run.facts(self.weights)? {
                Packed::Steers { weight, reason } => {
                    let tensor = unit
                        .tensors
                        .get(weight)
                        .context("a cached result names an unknown weight")?;
                    format!("tensor {} {reason}", tensor.weight.label)
                }
                Packed::Section { size, check_code } => {
                    return self.fill_in(run, unit, size, &check_code).map(|()| true);
                }
            },
        };
        run.note(format_args!("compiled instead of linked: {reason}"));
        Ok(false)
    }

    fn fill_in(&self, run: &mut Run, unit: &Unit, size: u64, check_code: &[u8]) -> Result<()> {
        run.set_method("linked");
        let renumbering = unit.module.for_first_layer()?.1;
        let renumber = |text: &[u8]| match (&renumbering, str::from_utf8(text)) {
            (Some(names), Ok(text)) => text.replace(&names.first, &names.real).into_bytes(),
            _ => text.to_vec(),
        };
        let mut root = bmodel::edit(run.store(), run.content(self.template, BMODEL)?)?;
        let blob = run.content(self.weights, COEFFICIENTS)?.sections.first().copied();
        root.replace_texts(renumber);
        root.set_net_name(&unit.module.name);
        root.set_coefficients(Section { blob: blob.filter(|_| size > 0), size }, check_code);
        let content = bmodel::save(run.store(), root)?;
        if unit.deploy.save_io_alone_config {
            let config = renumber(&run.read(self.template, IO_CONFIG)?);
            run.output_bytes(IO_CONFIG, config)?;
        }
        run.output(BMODEL, content)
    }
}

/// A piece, and where its nodes go.
struct PieceOf {
    compiler: Arc<Compiler>,
    target: String,
    piece: Arc<Piece>,
}

impl PieceOf {
    fn id(&self, step: &str) -> String {
        format!("{}/{}:{step}", self.target, self.piece.name)
    }

    fn add_template(&self, graph: &Graph, finished: &Finished) -> Result<NodeRef> {
        let node =
            Node::new(self.id("template"), "tpu template", crate::logic::ALL).setting("link", true);
        let shape = match Shape::of(&self.piece.unit(finished)?)? {
            Ok(shape) => shape,
            Err(reason) => {
                let node = node.setting("declined", &reason);
                let identity = Digest::of_value("declined", &reason);
                let add = || {
                    graph.add(node, move |run| run.set_facts(&Verdict::Declined(reason.clone())))
                };
                return Ok(self.compiler.shared(&self.target, identity, add));
            }
        };
        let node = shape.declare(self.compiler.with_options(node, &self.piece.deploy)?);
        let compiler = self.compiler.clone();
        Ok(self.compiler.shared(&self.target, shape.digest(), || {
            graph.add(node, move |run| shape.compile(&compiler, run))
        }))
    }

    fn add_weights(
        &self,
        graph: &Graph,
        finished: &Finished,
        template: NodeRef,
    ) -> Result<NodeRef> {
        let Verdict::Proven(layout) = finished.facts(template)? else { return Ok(template) };
        let (tensors, wary) = (self.piece.unit(finished)?.tensors, self.compiler.untested);
        // Weights go by position, so that a tied lm_head shares the node of the embedding.
        let values: Vec<_> = tensors.iter().map(|tensor| tensor.weight.digest()).collect();
        let mut node =
            Node::new(self.id("weights"), "tpu weights", crate::logic::ALL).setting("wary", wary);
        node = node.digest("layout", layout).needs(template);
        for (index, digest) in values.iter().enumerate() {
            node = node.digest(format!("weight {index}"), *digest);
        }
        let counts = tensors.iter().map(|tensor| tensor.declared.count() as u64);
        let (elements, largest) = (counts.clone().sum::<u64>(), counts.max().unwrap_or(0));
        let node = node.estimate(Estimate {
            seconds: elements as f32 * 3e-9,
            memory: 2 * largest,
            disk: 2 * elements,
        });
        let identity = Digest::of_value("weights", &(layout, values));
        Ok(self.compiler.shared(&self.target, identity, || {
            graph.add(node, move |run| pack(run, template, &tensors, wary))
        }))
    }
}

fn pack(run: &mut Run, template: NodeRef, tensors: &[Tensor], wary: bool) -> Result<()> {
    let layout: Layout = serde_json::from_slice(&run.read(template, LAYOUT)?)?;
    let constants = run.read(template, CONSTANTS)?;
    let mut sink = Checked { blob: run.store().writer()?, check_code: Sha256::new() };
    if let Err(error) =
        Packer::new(run.store(), tensors, wary).write(&layout, &constants, &mut sink)
    {
        let Steers { weight, reason } = error.downcast()?;
        return run.set_facts(&Packed::Steers { weight, reason: reason.to_owned() });
    }
    sink.blob.write_all(mlkiln_bmodel::padding(layout.size))?;
    run.output(COEFFICIENTS, sink.blob.finish()?)?;
    run.set_facts(&Packed::Section {
        size: layout.size,
        check_code: sink.check_code.finalize().into(),
    })
}

/// Stores a section while it computes the check code that the runtime tells sections apart by.
struct Checked {
    blob: BlobWriter,
    check_code: Sha256,
}

impl Write for Checked {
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
