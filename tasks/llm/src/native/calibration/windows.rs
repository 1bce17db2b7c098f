//! The `embedding:calibrate` node: takes windows from all over the user's text and a general one, and
//! looks their tokens up.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use mlkiln_graph::{Estimate, Graph, Node, NodeRef, Run};
use mlkiln_interpret::Rows;
use serde::{Deserialize, Serialize};

use super::states::{self, Pair, WINDOWS_IN_A_BATCH};
use crate::native::float_model::FloatPiece;
use crate::text::{TokenizerFiles, read_tokens};

/// The tokens of a window. It does not follow `seq_length`, so that lengths share a calibration.
pub const WINDOW: u64 = 256;

/// One window in so many starts with the text's first token. That is the tokenizer's start token, if it
/// has one, which every prompt begins with and which a model treats unlike any other.
const WINDOWS_PER_START: usize = 4;

/// A few made-up lines of each common kind of text. Codes that are chosen on one kind alone trade the
/// others away for next to nothing.
const GENERAL_TEXT: &str = include_str!("general.txt");

/// One window in so many comes from the general text, as far as that lasts.
const WINDOWS_PER_GENERAL: usize = 7;

/// A token says nothing new if the run of so many tokens that it ends has been seen before.
const RUN: usize = 4;

/// How much of a text is calibrated on.
#[derive(Clone, Copy)]
pub struct Sample {
    /// The tokens of each window.
    pub window: usize,
    /// The most tokens in all windows together.
    pub tokens: usize,
}

/// The facts of the `embedding:calibrate` node.
#[derive(Serialize, Deserialize)]
pub struct Variety {
    /// The number of tokens in the windows, without those that repeat earlier text. The fewer there
    /// are, the closer the codes stay to the checkpoint's values.
    pub different_tokens: usize,
}

impl Sample {
    /// Adds the node `id`. `text` is the node of the text's tokens, with the file's name for messages.
    pub fn add(
        self,
        graph: &Graph,
        id: String,
        text: (NodeRef, String),
        tokenizer: TokenizerFiles,
        embedding: FloatPiece,
    ) -> NodeRef {
        let memory = embedding.elements * size_of::<f32>() as u64;
        let node = (embedding.declare(Node::new(id, "llm calibration", crate::logic::CALIBRATION)))
            .setting("calibration_tokens", self.tokens)
            .setting("window", self.window)
            .result_of("the tokens of calibration_text", text.0)
            .estimate(Estimate { memory, ..Estimate::default() });
        graph.add(tokenizer.declare(node), move |run| self.run(run, &text, &tokenizer, &embedding))
    }

    fn run(
        self,
        run: &mut Run,
        (text, name): &(NodeRef, String),
        tokenizer: &TokenizerFiles,
        embedding: &FloatPiece,
    ) -> Result<()> {
        let all = read_tokens(run, *text)?;
        ensure!(
            all.len() >= self.window,
            "calibration_text is too short to calibrate on: {name} has {} tokens, and at least {} are \
             needed; about 100 kB of prose give a good result",
            all.len(),
            self.window
        );
        let general = match self.tokens / self.window / WINDOWS_PER_GENERAL * self.window {
            0 => Vec::new(),
            tokens => {
                Self { tokens, ..self }.windows(&tokenizer.open()?.encode(GENERAL_TEXT, true)?)
            }
        };
        let own = Self { tokens: self.tokens - general.len(), ..self }.windows(&all);
        let different = count_different(&own);
        if different < self.tokens / 2 {
            run.note(format_args!(
                "calibration_text has only {different} tokens that do not repeat, and \
                 calibration_tokens asks for {}; a longer or more varied text gives a better model",
                self.tokens
            ));
        }
        let tokens = [own, general].concat();
        run.set_facts(&Variety { different_tokens: count_different(&tokens) })?;
        let net = embedding.load(run.store())?;
        let batches = tokens.chunks(WINDOWS_IN_A_BATCH * self.window).map(|ids| {
            let float = net.run(Rows::of_numbers(ids.iter().copied()), self.window)?;
            Ok(Pair { quantized: float.clone(), float })
        });
        states::write(run, batches)
    }

    /// Whole windows, evenly spaced from the start of `text` to its end, one after the other.
    fn windows(self, text: &[u32]) -> Vec<u32> {
        let count = self.tokens.min(text.len()) / self.window;
        let mut tokens = Vec::new();
        for index in 0..count {
            let start = index * (text.len() - self.window) / (count - 1).max(1);
            tokens.push(text[if index % WINDOWS_PER_START == 0 { 0 } else { start }]);
            tokens.extend(&text[start + 1..start + self.window]);
        }
        tokens
    }
}

fn count_different(tokens: &[u32]) -> usize {
    tokens.windows(RUN).collect::<HashSet<_>>().len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_are_spread_over_the_whole_text_and_never_overlap() {
        let windows =
            |length, tokens| Sample { window: 2, tokens }.windows(&Vec::from_iter(0..length));
        assert_eq!(windows(102, 11), [0, 1, 25, 26, 50, 51, 75, 76, 0, 101]);
        assert_eq!(windows(7, 100), [0, 1, 2, 3, 5, 6]);
        assert_eq!(windows(2, 100), [0, 1]);
    }
}
