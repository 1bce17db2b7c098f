//! Greedy generation, with a KV cache.

use anyhow::{Context, Result};

use crate::attention::History;
use crate::net::Net;
use crate::rows::Rows;
use crate::scores::best_token;

/// A chain of nets from token ids to scores, with all that they have read.
pub struct Generator(Vec<(Net, History)>);

impl Generator {
    /// Each of `nets` takes the result of the one before. The last gives scores, and has no attention.
    pub fn new(nets: Vec<Net>) -> Self {
        Self(nets.into_iter().map(|net| (net, History::default())).collect())
    }

    /// Reads `tokens` after all earlier ones, and gives the likeliest to follow.
    pub fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let ((head, _), layers) = self.0.split_last_mut().context("the model has no nets")?;
        let last = tokens.len().checked_sub(1).context("there is no token to go on from")?;
        // On a thread of the pool, sharing out each of the many small products wakes no caller.
        let scores = rayon::scope(|_| {
            let mut states = Rows::of_numbers(tokens.iter().copied());
            for (net, history) in layers {
                states = net.run_after(history, states)?;
            }
            head.run(Rows { width: states.width, values: states.row(last).to_vec() }, 1)
        })?;
        best_token(&scores.values).context("the model computes NaN or infinite values")
    }
}
