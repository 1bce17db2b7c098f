//! The `:reference` nodes: the checkpoint in float32, which no chip or mode changes.

use std::io::Write;

use anyhow::{Result, ensure};
use mlkiln_graph::{Graph, Node, NodeRef, Run};
use mlkiln_interpret::Predictions;
use serde::{Deserialize, Serialize};

use super::windows::{STATES, Stream, Windows};
use crate::native::{FloatModel, FloatPiece};

/// The output of `lm_head:reference`: the [`Predictions`] at the positions that count.
pub const PREDICTIONS: &str = "predictions.bin";

/// The nodes of the reference.
pub struct Reference {
    /// The embedding and then each block, with the number of its weights that are multiplied.
    pub layers: Vec<(NodeRef, u64)>,
    /// Its output is [`PREDICTIONS`], and its facts are a [`Surprise`].
    pub lm_head: NodeRef,
    pub windows: Windows,
    pub hidden: usize,
    pub vocab: usize,
    /// How long one side should take.
    pub seconds: f32,
}

/// The facts of `lm_head:reference`.
#[derive(Serialize, Deserialize)]
pub struct Surprise {
    /// The sum of the negative log-likelihoods at the positions that count.
    pub total: f64,
}

impl Reference {
    /// Adds `TARGET/PIECE:reference` for each piece of `model`.
    pub fn add(graph: &Graph, target: &str, model: FloatModel, windows: Windows) -> Self {
        let FloatModel { embedding, blocks, lm_head, hidden, vocab } = model;
        let mut seconds = 0.0;
        let mut declare = |piece: &FloatPiece, before: Option<NodeRef>, bytes_per_token| {
            let id = format!("{target}/{}:reference", piece.name);
            let node =
                windows.declare(piece.declare(Node::new(id, "llm reference", crate::logic::EVAL)));
            let estimate = windows.estimate(piece.elements, bytes_per_token);
            seconds += estimate.seconds;
            before.into_iter().fold(node.estimate(estimate), |node, before| {
                node.result_of("the layer before", before)
            })
        };
        let mut layers = Vec::<(NodeRef, u64)>::new();
        for piece in [embedding].into_iter().chain(blocks) {
            let before = layers.last().map(|layer| layer.0);
            let node = declare(&piece, before, hidden * size_of::<f32>());
            let elements = piece.elements;
            layers.push((
                graph.add(node, move |run| run_layer(run, &piece, before, windows)),
                elements,
            ));
        }
        let (last, _) = layers[layers.len() - 1];
        let node = declare(&lm_head, Some(last), Predictions::size_of_one(vocab));
        let lm_head = graph.add(node, move |run| predict(run, &lm_head, last, windows));
        Self { layers, lm_head, windows, hidden, vocab, seconds }
    }
}

fn run_layer(
    run: &mut Run,
    piece: &FloatPiece,
    before: Option<NodeRef>,
    windows: Windows,
) -> Result<()> {
    let net = piece.load(run.store())?;
    let mut states = run.store().writer()?;
    windows.each_input(run, before, net.program().input_width, |input| {
        Ok(states.write_all(&net.run(input, windows.length)?.to_bytes())?)
    })?;
    run.output(STATES, states.finish()?)
}

fn predict(run: &mut Run, piece: &FloatPiece, before: NodeRef, windows: Windows) -> Result<()> {
    let net = piece.load(run.store())?;
    let mut stored = run.store().writer()?;
    let mut total = 0.0;
    let states = Stream::open(run, before, STATES)?;
    windows.each_scored(run, states, net.program().input_width, |states, next| {
        let (predictions, surprises) = Predictions::of(&net.run(states, 1)?, next);
        total += surprises.iter().sum::<f64>();
        Ok(stored.write_all(&predictions.bytes)?)
    })?;
    ensure!(
        total.is_finite(),
        "the checkpoint itself computes NaN or infinite values on this text; export it again, \
         or go back to one from before its training diverged"
    );
    run.output(PREDICTIONS, stored.finish()?)?;
    run.set_facts(&Surprise { total })
}
