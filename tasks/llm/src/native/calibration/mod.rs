//! `calibration_text`: the nodes that choose the codes of a model's quantised matrices.
//!
//! ```text
//! calibration:tokens -> embedding:calibrate -> block_0:calibrate -> … -> lm_head:calibrate
//! ```
//!
//! Each node takes the hidden states of the one before, and gives its own and its matrices' codes. They
//! run the [`FloatModel`], which is the same for every chip and length, so those share one calibration.
//! A piece then gets stand-ins for its matrices' values, and is otherwise as without calibration.

mod matrices;
mod stages;
mod states;
mod windows;

use std::collections::HashMap;
use std::io::Cursor;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::{Digest, TreePath};
use mlkiln_calibrate::StandIns;
use mlkiln_graph::{Estimate, Finished, Graph, Input, Node, NodeRef, Run};
use mlkiln_plan::{Planner, Settings};
use mlkiln_tpu::{DType, Weight};

use self::matrices::QuantizedMatrix;
use self::stages::Progress;
use self::states::STATES;
use self::windows::{Sample, WINDOW};
use crate::assemble::{Calibrated, layer_of};
use crate::logic::CALIBRATION;
use crate::native::float_model::{FloatModel, FloatPiece};
use crate::native::nets::Model;
use crate::native::pieces::Piece;
use crate::text::{Text, TokenizerFiles, add_tokens};

const TEXT_KEY: &str = "calibration_text";
const TOKENS_KEY: &str = "calibration_tokens";

/// The time that one weight takes for one token, as SmolLM2's do on two cores with AVX2.
const SECONDS_PER_WEIGHT_AND_TOKEN: f32 = 5e-11;

/// The calibration of each piece that has quantised matrices.
#[derive(Default)]
pub struct Calibration(HashMap<String, Calibrated>);

impl Calibration {
    /// Adds the nodes that calibrate `pieces`, if the target has a `calibration_text`.
    pub fn add(
        planner: &Planner,
        settings: &Settings,
        model: Model,
        pieces: &[Piece],
    ) -> Result<Self> {
        let Some(text) = text_to_use(planner, settings, model, pieces)? else {
            return Ok(Self::default());
        };
        let (graph, target) = (planner.graph(), settings.name());
        let Model { checkpoint, options, .. } = model;
        let tokens = settings.integer(TOKENS_KEY).unwrap_or_default();
        // A model whose context is shorter than a window has nets for its own `seq_length` at least.
        let with_window = |window| Ok((window, FloatModel::new(checkpoint, options, window)?));
        let (window, float) = with_window(WINDOW.min(tokens))
            .or_else(|_: anyhow::Error| with_window(options.seq_length.min(tokens)))?;

        let name = text.name.clone();
        let id = format!("{target}/calibration:tokens");
        let text = add_tokens(graph, id, text, checkpoint, None)?;
        let id = format!("{target}/embedding:calibrate");
        let sample = Sample { window: window as usize, tokens: tokens as usize };
        let embedding =
            sample.add(graph, id, (text, name), TokenizerFiles::of(checkpoint)?, float.embedding);

        let by_name: HashMap<_, _> = pieces.iter().map(|piece| (&piece.name, piece)).collect();
        let mut calibration = Self::default();
        let mut before = embedding;
        for piece in float.blocks.into_iter().chain([float.lm_head]) {
            let name = piece.name.clone();
            let matrices: Arc<[_]> = matrices::of(model, by_name[&name]).into();
            let step = Step { piece, matrices: matrices.clone(), sample, embedding, before };
            let node = step.add(graph, format!("{target}/{name}:calibrate"), float.hidden)?;
            if !matrices.is_empty() {
                let weights = Arc::new(move |finished: &Finished| {
                    matrices.iter().map(|matrix| stand_ins(finished, node, matrix)).collect()
                });
                calibration.0.insert(name, Calibrated { node, weights });
            }
            before = node;
        }
        Ok(calibration)
    }

    /// The calibration of the piece `name`. All nets of a layer have the same.
    pub fn of(&self, name: &str) -> Option<Calibrated> {
        let first_of_layer = layer_of(name).map(|layer| format!("block_{layer}"));
        self.0.get(first_of_layer.as_deref().unwrap_or(name)).cloned()
    }
}

/// The target's text, if it has one and there is something to calibrate.
fn text_to_use(
    planner: &Planner,
    settings: &Settings,
    model: Model,
    pieces: &[Piece],
) -> Result<Option<Text>> {
    let Some(text) = Text::of(planner, settings, TEXT_KEY)? else {
        if settings.has(TOKENS_KEY) {
            let message = format_args!("`{TOKENS_KEY}` needs a text to take them from");
            bail!(settings.problem(TOKENS_KEY, message).help(format_args!("add `{TEXT_KEY}`")));
        }
        return Ok(None);
    };
    let has_blocks =
        model.checkpoint.tensors.values().any(|tensor| tensor.quantised_as().is_some());
    if model.config.packing.is_some() || has_blocks {
        let message = "the checkpoint is already quantised, so it cannot be calibrated";
        bail!(settings.problem(TEXT_KEY, message).help(format_args!(
            "name the float checkpoint that it was made from as `model`, or remove `{TEXT_KEY}`"
        )));
    }
    if !pieces.iter().any(|piece| piece.deploy.quantize.has_groups()) {
        // This is no error, so that a matrix of modes can hold a 16-bit one.
        mlkiln_exec::warn(format_args!(
            "{}: no piece has 4 or 8 bits, so `{TEXT_KEY}` has nothing to calibrate",
            settings.name()
        ));
        return Ok(None);
    }
    Ok(Some(text))
}

/// The calibration of one block, or of lm_head.
struct Step {
    piece: FloatPiece,
    /// The matrices to choose codes for. Without any, the states only pass through.
    matrices: Arc<[QuantizedMatrix]>,
    sample: Sample,
    /// The node that took the sample.
    embedding: NodeRef,
    /// The node whose states are the piece's input.
    before: NodeRef,
}

impl Step {
    fn add(self, graph: &Graph, id: String, hidden: usize) -> Result<NodeRef> {
        let states = Input::Output(self.before, TreePath::new(STATES)?);
        let node = (self.piece.declare(Node::new(id, "llm calibration", CALIBRATION)))
            .setting("window", self.sample.window)
            .facts_of("the variety of the text", self.embedding)
            .input("the states of the layer before", &states)
            .estimate(self.estimate(hidden as u64));
        let node =
            self.matrices.iter().fold(node, |node, matrix| node.setting(&*matrix.name, matrix));
        Ok(graph.add(node, move |run| self.run(run)))
    }

    fn estimate(&self, hidden: u64) -> Estimate {
        let (tokens, weights) = (self.sample.tokens as u64, self.piece.elements);
        let widest = self.matrices.iter().map(|matrix| matrix.inputs as u64).max().unwrap_or(0);
        // The weights in two forms, the values of all tokens, and a Hessian with its two factors.
        let floats = 2 * weights + tokens * (4 * hidden + widest) + 3 * widest * widest;
        Estimate {
            seconds: SECONDS_PER_WEIGHT_AND_TOKEN * (weights * tokens) as f32,
            memory: floats * size_of::<f32>() as u64,
            disk: weights + states::size(tokens * hidden),
        }
    }

    fn run(&self, run: &mut Run) -> Result<()> {
        run.set_method("calibrated");
        let net = self.piece.load(run.store())?;
        let batches =
            states::read(run, self.before, net.program().input_width, self.sample.window)?;
        let variety = run.facts::<windows::Variety>(self.embedding)?;
        let mut progress = Progress::new(net, batches, self.sample.window);
        let is_block = layer_of(&self.piece.name).is_some();
        progress.quantize(
            &self.matrices,
            variety.different_tokens,
            is_block,
            |matrix, bytes| run.output_bytes(&matrix.name, bytes),
        )?;
        // lm_head's results would be large, and nothing follows it.
        if is_block { states::write(run, progress.finish()) } else { Ok(()) }
    }
}

/// The weight from which the compiler gets the codes that `node` chose for `matrix`.
fn stand_ins(finished: &Finished, node: NodeRef, matrix: &QuantizedMatrix) -> Result<Weight> {
    let QuantizedMatrix { ref name, inputs, outputs, format, .. } = *matrix;
    let (store, kept) = (finished.store().clone(), finished.content(node, name)?.clone());
    let ingredients = (mlkiln_calibrate::logic::ALL, kept.digest(), matrix.to_string());
    let recipe = Digest::of_value("stand-ins", &ingredients);
    let size = (inputs * outputs * size_of::<f32>()) as u64;
    let weight = Weight::streamed(name, DType::F32, recipe, size, move || {
        Ok(Box::new(StandIns::new(Cursor::new(store.read_content(&kept)?), format, inputs)))
    });
    Ok(weight.transposed())
}
