//! Linking: a piece's bmodel as the template of its shape, with its own name and weights.
//!
//! ```text
//! PIECE:mlir -> PIECE:template -> PIECE:weights -> PIECE:bmodel
//! ```
//!
//! The two nodes in the middle are shared by all pieces that need the same, and are looked at only
//! if a `:bmodel` node has to run. Their results are not in its key, because its own inputs decide
//! them. Their code is, so a repair of the packer reaches every piece that was linked. Whenever
//! either declines, the `:bmodel` node runs the real compiler.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use mlkiln_cache::Digest;
use mlkiln_graph::{Estimate, Finished, Graph, Node, NodeRef, Run};
use parking_lot::Mutex;

use crate::bmodel;
use crate::compile::{Backend, estimate};
use crate::logic::{LINKER, PACKER, TEMPLATE};
use crate::pack::node::{Packed, Packing, SECONDS_PER_ELEMENT};
use crate::paths::{BMODEL, IO_CONFIG};
use crate::piece::{LoadedPiece, Piece};
use crate::section::Section;
use crate::template::{self, Proof, Shape, Verdict};

/// The toolchain whose steering weights have been searched for. Any other must pass the same proof,
/// with probes of full size, and gets constant tensors compiled as well.
const TESTED_VERSION: &str = "1.30.2";
/// The time to link a piece, which packs only its rotary tables.
const SECONDS_TO_LINK: f32 = 0.001;

/// Adds the nodes that pieces are linked from, each once for a target.
pub(crate) struct Linker {
    backend: Arc<Backend>,
    is_tested_version: bool,
    /// The nodes so far, by their target and by a digest of what they make.
    added: Mutex<HashMap<(String, Digest), NodeRef>>,
    /// The [roles](role) whose template has been counted in the estimate of a piece.
    estimated: Mutex<HashSet<Role>>,
    /// The roles that have a template.
    templated: Mutex<HashSet<Role>>,
}

/// A target, and the name of some of its pieces without their numbers.
type Role = (String, String);

fn role(target: &str, piece: &Piece) -> Role {
    (target.to_owned(), piece.name.replace(|letter: char| letter.is_ascii_digit(), ""))
}

/// The nodes from which one piece is linked.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub template: NodeRef,
    pub weights: NodeRef,
    is_tested_version: bool,
}

impl Linker {
    /// The linker for a toolchain of this `version`.
    pub fn new(backend: Arc<Backend>, version: &str) -> Self {
        Self {
            backend,
            is_tested_version: version == TESTED_VERSION,
            added: Mutex::default(),
            estimated: Mutex::default(),
            templated: Mutex::default(),
        }
    }

    /// Adds `TARGET/PIECE:template` and `TARGET/PIECE:weights`. Either may turn out to be the node
    /// of an earlier piece.
    pub fn add(self: &Arc<Self>, graph: &Graph, target: &str, piece: &Arc<Piece>) -> Link {
        let place = Arc::new(Place {
            linker: self.clone(),
            target: target.to_owned(),
            piece: piece.clone(),
        });
        let seconds = self.seconds_for_template(target, piece);
        let template = graph.then_estimated(place.id("template"), piece.producers(), seconds, {
            let place = place.clone();
            move |graph, finished| place.add_template(graph, finished)
        });
        let after = piece.producers().into_iter().chain([template]);
        let seconds = SECONDS_PER_ELEMENT * piece.elements() as f32;
        let weights =
            graph.then_estimated(place.id("weights"), after, seconds, move |graph, finished| {
                place.add_weights(graph, finished, template)
            });
        Link { template, weights, is_tested_version: self.is_tested_version }
    }

    /// The template whose layout says where the weights of `piece` lie in its bmodel, also if the
    /// piece is compiled instead of linked.
    pub fn add_layout(
        self: &Arc<Self>,
        graph: &Graph,
        target: &str,
        piece: &Arc<Piece>,
    ) -> NodeRef {
        let place = Place { linker: self.clone(), target: target.to_owned(), piece: piece.clone() };
        graph.then(place.id("template"), piece.producers(), move |graph, finished| {
            place.add_template_of(graph, &place.piece.load(finished)?)
        })
    }

    /// A guess, made before the piece's MLIR exists, at what its template adds to a build. Pieces
    /// that differ only in their layer number are taken to share one.
    fn seconds_for_template(&self, target: &str, piece: &Piece) -> f32 {
        let mut estimated = self.estimated.lock();
        let is_first = estimated.insert(role(target, piece));
        let cost = template::expected_cost(piece.elements(), self.is_tested_version);
        if is_first { cost.seconds } else { 0.0 }
    }
}

impl Link {
    /// Adds what linking needs to the `:bmodel` node of `piece`.
    pub fn declare(&self, node: Node, piece: &Piece) -> Node {
        // It may yet be compiled, so it asks for the memory that this takes.
        let memory = estimate(piece.elements()).memory;
        node.setting("link", true)
            .logic("mlkiln's code for templates", TEMPLATE)
            .logic("mlkiln's packer", PACKER)
            .logic("mlkiln's linker", LINKER)
            .needs(self.template)
            .needs(self.weights)
            .estimate(Estimate { seconds: SECONDS_TO_LINK, memory, disk: 0 })
    }

    /// Gives the node its outputs, or says why the piece must be compiled and returns false.
    pub fn try_linking(&self, run: &mut Run, piece: &LoadedPiece) -> Result<bool> {
        let reason = match run.facts(self.template)? {
            Verdict::Declined(reason) => reason,
            Verdict::Proven(proof) => {
                match packing(self.template, proof, piece, self.is_tested_version)
                    .complete(run, self.weights)?
                {
                    Packed::NeedsCompiler { weight, reason } => {
                        let tensor = piece
                            .tensors
                            .get(weight)
                            .context("a cached result names an unknown weight")?;
                        format!("tensor {} {reason}", tensor.weight.label)
                    }
                    Packed::Done((section, check_code)) => {
                        return self.fill_in(run, piece, section, &check_code).map(|()| true);
                    }
                }
            }
        };
        run.note(format_args!("compiled instead of linked: {reason}"));
        Ok(false)
    }

    fn fill_in(
        &self,
        run: &mut Run,
        piece: &LoadedPiece,
        section: Section,
        check_code: &[u8],
    ) -> Result<()> {
        run.set_method("linked");
        let renumbering = piece.module.for_first_layer()?.1;
        let renumber = |text: &[u8]| match (&renumbering, str::from_utf8(text)) {
            (Some(names), Ok(text)) => text.replace(&names.first, &names.real).into_bytes(),
            _ => text.to_vec(),
        };
        let mut root = bmodel::edit(run.store(), run.content(self.template, BMODEL)?)?;
        root.replace_texts(renumber);
        root.set_net_name(&piece.module.name);
        root.set_coefficients(section, check_code);
        let content = bmodel::save(run.store(), root)?;
        if piece.deploy.save_io_alone_config {
            let config = renumber(&run.read(self.template, IO_CONFIG)?);
            run.output_bytes(IO_CONFIG, config)?;
        }
        run.output(BMODEL, content)
    }
}

/// The packing of `piece` for the `template` with this `proof`.
fn packing(
    template: NodeRef,
    proof: Proof,
    piece: &LoadedPiece,
    is_tested_version: bool,
) -> Packing {
    Packing {
        template,
        division: proof.division,
        tensors: piece.tensors.clone(),
        refuse_constant_tensors: !is_tested_version,
    }
}

/// A piece, and the target that its nodes belong to.
struct Place {
    linker: Arc<Linker>,
    target: String,
    piece: Arc<Piece>,
}

impl Place {
    fn id(&self, step: &str) -> String {
        format!("{}/{}:{step}", self.target, self.piece.name)
    }

    fn add_template(&self, graph: &Graph, finished: &Finished) -> Result<NodeRef> {
        let id = self.id("template");
        let piece = self.piece.load(finished)?;
        if let Some(reason) = Shape::obstacle(&piece) {
            let identity = Digest::of_value("declined", &reason);
            return self.add_once(identity, || Ok(template::add_declined(graph, id, reason)));
        }
        self.add_template_of(graph, &piece)
    }

    fn add_template_of(&self, graph: &Graph, piece: &LoadedPiece) -> Result<NodeRef> {
        let id = self.id("template");
        let shape = Shape::of(piece)?;
        self.add_once(shape.digest(), || {
            let has_io_config = piece.io_config.is_some();
            let compile =
                self.linker.backend.compile(&self.target, &piece.deploy, has_io_config)?;
            let mut templated = self.linker.templated.lock();
            let is_first = templated.insert(role(&self.target, &self.piece));
            template::add(graph, id, shape, compile, self.linker.is_tested_version, is_first)
        })
    }

    fn add_weights(
        &self,
        graph: &Graph,
        finished: &Finished,
        template: NodeRef,
    ) -> Result<NodeRef> {
        let Verdict::Proven(proof) = finished.facts(template)? else { return Ok(template) };
        let piece = self.piece.load(finished)?;
        let packing = packing(template, proof, &piece, self.linker.is_tested_version);
        self.add_once(packing.identity(), || Ok(packing.add(graph, self.id("weights"))))
    }

    /// The target's node that `identity` stands for. `add` runs for the first piece that asks.
    fn add_once(&self, identity: Digest, add: impl FnOnce() -> Result<NodeRef>) -> Result<NodeRef> {
        let mut added = self.linker.added.lock();
        let key = (self.target.clone(), identity);
        if let Some(&node) = added.get(&key) {
            return Ok(node);
        }
        Ok(*added.entry(key).or_insert(add()?))
    }
}
