//! The tokens that are measured, cut into windows, and the values that go from layer to layer.
//!
//! A node takes a few windows at a time and streams the rest, so a longer text needs no more memory.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use mlkiln_graph::{Estimate, Finished, Graph, Node, NodeRef};
use mlkiln_interpret::Rows;

use crate::text::{TokenCount, read_tokens};

/// The output of a layer's node: a row of little-endian float32 for each token.
pub const STATES: &str = "states.bin";
/// A text with fewer tokens says nothing about a model, unless fewer are asked for.
const FEWEST_TOKENS: usize = 32;
/// A batch is as many whole windows as fit into so many tokens, and at least one.
const BATCH_TOKENS: usize = 2048;
/// How many tokens are scored at a time. With 150,000 in the vocabulary, their scores take 300 MB.
const SCORED_TOKENS: usize = 512;
/// The time for one weight and one token, as measured on two cores with AVX2.
const SECONDS_PER_PRODUCT: f32 = 2e-11;

/// The tokens of a measurement.
#[derive(Clone, Copy)]
pub struct Windows {
    /// The node of the token ids.
    pub tokens: NodeRef,
    /// The length of a window. The last one may be shorter.
    pub length: usize,
    /// The most tokens that there can be.
    pub wanted: usize,
}

impl Windows {
    /// Adds the check that `tokens`, of the text with this `name`, are enough.
    pub fn add(
        graph: &Graph,
        target: &str,
        tokens: NodeRef,
        name: String,
        wanted: usize,
        length: usize,
    ) -> Self {
        let tokens = graph.then(format!("{target}:text-length"), [tokens], move |_, finished| {
            let found = finished.facts::<TokenCount>(tokens)?.tokens;
            let fewest = FEWEST_TOKENS.min(wanted);
            ensure!(
                found >= fewest,
                "the text {name} is too short to measure on: it has {found} of at least {fewest} tokens; \
                 use a few pages of text like what the model will read"
            );
            Ok(tokens)
        });
        Self { tokens, length, wanted }
    }

    /// Keys `node` on the tokens and their windows.
    pub fn declare(self, node: Node) -> Node {
        node.result_of("the text's tokens", self.tokens).setting("window", self.length)
    }

    /// What it takes to run a net with so many `weights`, and to store `bytes_per_token`. The text
    /// may be far shorter than is wanted, so no room is demanded for more than one batch.
    pub fn estimate(self, weights: u64, bytes_per_token: usize) -> Estimate {
        let batch = (self.wanted.min(BATCH_TOKENS) * bytes_per_token) as u64;
        let seconds = SECONDS_PER_PRODUCT * weights as f32 * self.wanted as f32;
        Estimate { seconds, memory: 2 * weights + batch, disk: batch }
    }

    /// The token ids, in batches of whole windows.
    pub fn batches(self, finished: &Finished) -> Result<Vec<Vec<u32>>> {
        let size = self.length * (BATCH_TOKENS / self.length).max(1);
        Ok(read_tokens(finished, self.tokens)?.chunks(size).map(<[u32]>::to_vec).collect())
    }

    /// Passes the states of the positions that count to `visit`, a few at a time, each with the token
    /// that follows it. A window's last position does not count.
    pub fn each_scored(
        self,
        finished: &Finished,
        mut states: Stream,
        width: usize,
        mut visit: impl FnMut(Rows, &[u32]) -> Result<()>,
    ) -> Result<()> {
        for batch in self.batches(finished)? {
            let all = states.rows(batch.len(), width)?;
            let counts = |position: &usize| !(position + 1).is_multiple_of(self.length);
            let positions: Vec<_> = (0..batch.len() - 1).filter(counts).collect();
            for positions in positions.chunks(SCORED_TOKENS) {
                mlkiln_exec::check_interrupt()?;
                let rows: Vec<_> = positions.iter().map(|&position| all.row(position)).collect();
                let next: Vec<_> = positions.iter().map(|position| batch[position + 1]).collect();
                visit(Rows { width, values: rows.concat() }, &next)?;
            }
        }
        Ok(())
    }

    /// Passes each batch's input to `visit`: the `states` of the layer before, or else token ids.
    pub fn each_input(
        self,
        finished: &Finished,
        states: Option<NodeRef>,
        width: usize,
        mut visit: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let mut states = states.map(|node| Stream::open(finished, node, STATES)).transpose()?;
        for batch in self.batches(finished)? {
            mlkiln_exec::check_interrupt()?;
            visit(match &mut states {
                Some(states) => states.rows(batch.len(), width)?,
                None => Rows::of_numbers(batch),
            })?;
        }
        Ok(())
    }
}

/// An output of an earlier node, read from front to back. The read that reaches its end checks it.
pub struct Stream(Box<dyn Read>);

impl Stream {
    pub fn open(finished: &Finished, node: NodeRef, path: &str) -> Result<Self> {
        let blob =
            finished.content(node, path)?.sections.first().context("a layer gave nothing")?;
        Ok(Self(Box::new(finished.store().reader(*blob)?)))
    }

    /// The next `size` bytes.
    pub fn bytes(&mut self, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The next `count` rows of [`STATES`].
    pub fn rows(&mut self, count: usize, width: usize) -> Result<Rows> {
        Ok(Rows::from_bytes(width, &self.bytes(count * width * size_of::<f32>())?))
    }
}
