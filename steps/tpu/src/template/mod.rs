//! The `:template` node: what the compiler makes of one shape of piece, without the weights.

mod candidates;
mod compiled;
mod placed;
mod probe;
mod proof;
mod shape;
pub(crate) mod split;
mod weightless;

use anyhow::{Result, ensure};
use mlkiln_exec::{CommandFailed, Ending, Workspace};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};

use self::compiled::Compiled;
use self::placed::Placed;
use self::proof::{Unproven, discover, reproduces};
pub(crate) use self::shape::Shape;
use self::weightless::Weightless;
use crate::bmodel;
use crate::compile::{Compile, estimate};
use crate::pack::NeedsCompiler;
use crate::pack::division::Division;
use crate::paths::{BMODEL, CONSTANTS, IO_CONFIG, LAYOUT, file};
use crate::piece::LoadedPiece;
use crate::section::Section;

/// A lowered weight has at least half a byte, where a probe has four. A compile without the probes
/// is estimated as one with so many times fewer elements.
const WEIGHTLESS_GAIN: u64 = 8;
/// About the time to build the kernels of one attention, one after another.
const KERNEL_SECONDS: f32 = 3.0;

/// The facts of a `:template` node.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// The packer has reproduced the compiler's section.
    Proven(Proof),
    /// Why pieces of this shape are compiled.
    Declined(String),
}

/// What is known of a template that the packer has reproduced.
#[derive(Serialize, Deserialize)]
pub(crate) struct Proof {
    pub given: Given,
    pub division: Division,
}

/// What the compiler was given of a shape's large weights.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Given {
    /// Stubs in place of the one table, or of the matrices of a vision tower.
    Stub,
    /// Probes that the packer has lowered.
    Lowered,
    /// Probes in float32, as if they were a checkpoint.
    Floats,
}

/// The work of a `:template` node.
struct Template {
    shape: Shape,
    compile: Compile,
    /// None if the shape is small.
    weightless: Option<Weightless>,
    is_tested_version: bool,
}

/// What the template of a shape with so many `elements` should take.
pub(crate) fn expected_cost(elements: u64, is_tested_version: bool) -> Estimate {
    let is_weightless = is_tested_version && elements >= weightless::FEWEST_ELEMENTS as u64;
    estimate(if is_weightless { elements / WEIGHTLESS_GAIN } else { elements })
}

/// Adds the node `id`, which compiles `shape` with probe weights. It has outputs only if its
/// [`Verdict`] is that the packer reproduces the result.
///
/// The template that `is_first` among those of like pieces builds the kernels for all. Its estimate
/// says so, and it starts first. Another that ran beside it would only hold a job slot and wait.
pub(crate) fn add(
    graph: &Graph,
    id: String,
    shape: Shape,
    compile: Compile,
    is_tested_version: bool,
    is_first: bool,
) -> Result<NodeRef> {
    let mut node = shape.declare(compile.declare(new_node(id)))?;
    let weightless = Weightless::of(shape.piece(), &compile)?;
    if let Some(weightless) = &weightless {
        node = weightless.declare(node).setting("without weights", is_tested_version);
    }
    let mut cost = expected_cost(shape.elements(), is_tested_version && weightless.is_some());
    if is_first && shape.piece().module.text.contains("top.FAttention") {
        cost.seconds += KERNEL_SECONDS;
    }
    let template = Template { shape, compile, weightless, is_tested_version };
    Ok(graph.add(node.estimate(cost), move |run| {
        run.set_method("compiled");
        let verdict = template.make(run)?;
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

impl Template {
    /// Tries the cheapest way first. Only the last, with floats, can decline the shape or fail.
    fn make(&self, run: &mut Run) -> Result<Verdict> {
        let mut obstacle = None;
        let cheaper: &[Given] = match &self.weightless {
            None => &[],
            Some(_) if !self.is_tested_version => {
                obstacle = Some("this version of the compiler is not tested without them".into());
                &[]
            }
            Some(weightless) if weightless.takes_stubs() => &[Given::Stub, Given::Lowered],
            Some(_) => &[Given::Lowered],
        };
        for &given in cheaper {
            match self.prove(run, given) {
                Ok(proof) => return Ok(Verdict::Proven(proof)),
                Err(error) if is_refusal(&error) => {
                    run.log(format!("mlkiln: giving the compiler more weights, as {error:#}\n"))?;
                    obstacle = Some(format!("without them, {}", error.root_cause()));
                }
                Err(error) => return Err(error),
            }
        }
        match self.prove(run, Given::Floats) {
            Ok(proof) => {
                if let Some(obstacle) = obstacle {
                    run.note(format_args!("compiled with weights of full size: {obstacle}"));
                }
                Ok(Verdict::Proven(proof))
            }
            Err(error) => Ok(Verdict::Declined(error.downcast::<Unproven>()?.0)),
        }
    }

    /// Compiles `piece`, and opens the result.
    fn compile(
        &self,
        run: &mut Run,
        piece: &LoadedPiece,
        given: Given,
    ) -> Result<(Workspace, Compiled)> {
        let (workspace, left_out) = match &self.weightless {
            Some(weightless) if given != Given::Floats => {
                weightless.compile(run, &self.compile, piece, given == Given::Stub)?
            }
            _ => (self.compile.run(run, piece)?, Vec::new()),
        };
        let placed = (given == Given::Stub).then(|| Placed::read(&workspace, left_out)).transpose();
        let placed =
            placed.map_err(|error| Unproven(format!("its weights cannot be placed: {error:#}")))?;
        let compiled = Compiled::open(&workspace.path(file::BMODEL), &piece.module, placed)?;
        let compiled = compiled.ok_or_else(|| {
            Unproven::new("its bmodel is not one net with one section of weights")
        })?;
        Ok((workspace, compiled))
    }

    /// Gives the node its outputs, or fails with [`Unproven`].
    fn prove(&self, run: &mut Run, given: Given) -> Result<Proof> {
        let store = run.store().clone();
        let piece = self.shape.with_probes(0);
        let (workspace, compiled) = self.compile(run, &piece, given)?;
        ensure!(
            !compiled.names_the_layer(&piece.module)?,
            Unproven::new("its commands hold the number of the layer")
        );
        let mut found = discover(&store, &piece.tensors, &piece.deploy, &compiled)?;
        ensure!(
            reproduces(&store, &piece.tensors, &found, &compiled)?,
            Unproven::new("the packer does not reproduce this compiler's weights bit for bit")
        );
        if found.has_unmatched_tensors {
            let second = self.shape.with_probes(1);
            let (_workspace, compiled) = self.compile(run, &second, given)?;
            ensure!(
                reproduces(&store, &second.tensors, &found, &compiled)?,
                Unproven::new(
                    "the compiler derives a tensor from the weights that the packer does not know"
                )
            );
        }

        let path = workspace.path(file::BMODEL);
        let weights = compiled.section();
        let mut root = bmodel::import_sections(&store, &compiled.bmodel, &path, weights)?;
        if let Some(placed) = compiled.placed() {
            found.layout = placed.layout(found.layout);
            let tensors =
                placed.tensors.iter().map(|(at, _)| (at.role.as_str(), at.offset, at.size));
            root.place_tensors(placed.address, &tensors.collect::<Vec<_>>());
        }
        root.set_coefficients(Section::default(), &[]);
        let locations = bmodel::locations(&root);
        run.output(BMODEL, bmodel::save(&store, root)?)?;
        run.output_bytes(LAYOUT, serde_json::to_vec(&found.layout)?)?;
        run.output_bytes(CONSTANTS, &found.constants)?;
        if piece.deploy.save_io_alone_config {
            run.keep(&workspace, IO_CONFIG)?;
        }
        let weights = &piece.module.weights;
        let division = Division::of(&found.layout, &found.constants, &locations, weights);
        Ok(Proof { given, division })
    }
}

/// Whether `error` says that one way to compile does not work, so that another still may.
fn is_refusal(error: &anyhow::Error) -> bool {
    let refused = |CommandFailed { ending, .. }: &CommandFailed| {
        *ending != Ending::TimedOut && !ending.suggests_no_memory()
    };
    error.is::<Unproven>()
        || error.is::<NeedsCompiler>()
        || error.downcast_ref().is_some_and(refused)
}
