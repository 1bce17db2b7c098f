//! The `:eval` nodes: the built model on the same tokens as the reference, and how the two differ.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mlkiln_graph::{Graph, Node, NodeRef, Run};
use mlkiln_interpret::Predictions;
use mlkiln_plan::figures::{Figures, LayerError};
use serde::{Deserialize, Serialize};

use super::pieces::BuiltPiece;
use super::reference::{PREDICTIONS, Reference, Surprise};
use super::windows::{STATES, Stream};

/// The facts of `TARGET:eval`.
#[derive(Serialize, Deserialize)]
pub struct Measurement {
    /// What goes into the manifest and the report.
    pub provenance: Provenance,
    /// The error after the embedding and after each block.
    pub layers: Vec<LayerError>,
}

/// A measurement's part of its target's provenance.
#[derive(Serialize, Deserialize)]
pub struct Provenance {
    /// `kl`, `top1`, `perplexity`, `reference_perplexity` and `tokens`.
    pub eval: Figures,
}

/// Adds `TARGET/PIECE:eval` for each of `pieces` but the last, and for that `TARGET:eval`.
pub fn add(
    graph: &Graph,
    target: &str,
    mut pieces: Vec<BuiltPiece>,
    reference: &Arc<Reference>,
) -> Result<NodeRef> {
    let Reference { windows, hidden, vocab, .. } = **reference;
    let lm_head = pieces.pop().context("internal error: the model has no pieces")?;
    ensure!(pieces.len() == reference.layers.len(), "internal error: a block is missing");
    let declare = |id: String, piece: &BuiltPiece, before: Option<&NodeRef>, expected| {
        let node = piece.declare(windows.declare(Node::new(id, "llm eval", crate::logic::EVAL)))?;
        let node = node.result_of("the reference", expected);
        anyhow::Ok(
            before
                .into_iter()
                .fold(node, |node, before| node.result_of("the layer before", *before)),
        )
    };

    let mut layers = Vec::new();
    for (piece, &(expected, weights)) in pieces.into_iter().zip(&reference.layers) {
        let before = layers.last().copied();
        let node =
            declare(format!("{target}/{}:eval", piece.name), &piece, before.as_ref(), expected)?;
        let node = node
            .setting("piece", &piece.name)
            .estimate(windows.estimate(weights, hidden * size_of::<f32>()));
        let reference = reference.clone();
        layers
            .push(graph.add(node, move |run| run_layer(run, &piece, before, expected, &reference)));
    }
    let mut node = declare(format!("{target}:eval"), &lm_head, layers.last(), reference.lm_head)?;
    for (index, layer) in layers.iter().enumerate() {
        node = node.facts_of(format!("the error of layer {index}"), *layer);
    }
    let node = node.estimate(windows.estimate((hidden * vocab) as u64, 0));
    let reference = reference.clone();
    Ok(graph.add(node, move |run| compare(run, &lm_head, &layers, &reference)))
}

/// Runs one layer, and holds its output against the reference's, which the node `expected` has.
fn run_layer(
    run: &mut Run,
    piece: &BuiltPiece,
    before: Option<NodeRef>,
    expected: NodeRef,
    reference: &Reference,
) -> Result<()> {
    let net = piece.load(run)?;
    let mut expected = Stream::open(run, expected, STATES)?;
    let mut states = run.store().writer()?;
    // A few tokens have states far longer than the rest, so each is held against its own length.
    let (mut total, mut count) = (0.0, 0);
    reference.windows.each_input(run, before, net.program().input_width, |input| {
        let output = net.run(input, reference.windows.length)?;
        total += output.total_error(&expected.rows(output.count(), reference.hidden)?);
        count += output.count();
        Ok(states.write_all(&output.to_bytes())?)
    })?;
    ensure!(total.is_finite(), not_finite(&piece.name));
    run.output(STATES, states.finish()?)?;
    run.set_facts(&LayerError { name: piece.name.clone(), error: total / count as f64 })
}

/// Runs lm_head after `layers`, and works the figures out.
fn compare(
    run: &mut Run,
    piece: &BuiltPiece,
    layers: &[NodeRef],
    reference: &Reference,
) -> Result<()> {
    let net = piece.load(run)?;
    let states = Stream::open(run, layers[layers.len() - 1], STATES)?;
    let mut expected = Stream::open(run, reference.lm_head, PREDICTIONS)?;
    let (mut count, mut agreed) = (0u32, 0u32);
    let (mut kl, mut surprise) = (0.0, 0.0);
    reference.windows.each_scored(run, states, reference.hidden, |states, next| {
        let bytes = expected.bytes(next.len() * Predictions::size_of_one(reference.vocab))?;
        for position in (Predictions { bytes }).compare(net.run(states, 1)?, next) {
            count += 1;
            agreed += u32::from(position.agrees);
            kl += position.kl;
            surprise += position.surprise;
        }
        Ok(())
    })?;
    ensure!(kl.is_finite(), not_finite(&piece.name));

    let mean = |total: f64| total / f64::from(count);
    let reference_surprise = run.facts::<Surprise>(reference.lm_head)?.total;
    let figures = [
        // Rounding can take the mean of two equal models just below zero.
        ("kl", mean(kl).max(0.0).into()),
        ("top1", mean(agreed.into()).into()),
        ("perplexity", mean(surprise).exp().into()),
        ("reference_perplexity", mean(reference_surprise).exp().into()),
        ("tokens", count.into()),
    ];
    let eval = figures.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    let layers = layers.iter().map(|layer| run.facts(*layer)).collect::<Result<_>>()?;
    run.set_facts(&Measurement { provenance: Provenance { eval }, layers })
}

fn not_finite(piece: &str) -> String {
    format!(
        "the built {piece} computes NaN or infinite values on this text; do not use this model, \
         and run `mlkiln verify` on that piece"
    )
}
