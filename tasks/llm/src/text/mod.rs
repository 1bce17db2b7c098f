//! A user's text as the tokens of a model.

mod chat;
mod document;
mod tokenizer;

use anyhow::{Context, Result, ensure};
use mlkiln_graph::{Finished, Graph, Input, Node, NodeRef};
use mlkiln_plan::{Planner, Settings};
use serde::{Deserialize, Serialize};

use self::document::{Document, MAX_BYTES};
pub use self::tokenizer::{Tokenizer, TokenizerFiles};
use crate::checkpoint::Checkpoint;

/// The output of the node that [`add_tokens`] adds: each id as four little-endian bytes.
const TOKENS: &str = "tokens.bin";

/// A file of plain text or of JSON lines.
#[derive(Clone, Debug)]
pub struct Text {
    /// What explanations call it, such as `calibration_text`.
    pub key: &'static str,
    /// The path as the user wrote it. Its ending says whether the file has JSON lines.
    pub name: String,
    /// The file.
    pub input: Input,
}

/// The facts of the node that [`add_tokens`] adds.
#[derive(Serialize, Deserialize)]
pub struct TokenCount {
    /// The number of its tokens.
    pub tokens: usize,
}

impl Text {
    /// The file that `key` of `settings` names, if it is set.
    pub fn of(planner: &Planner, settings: &Settings, key: &'static str) -> Result<Option<Self>> {
        let Some(name) = settings.text(key) else { return Ok(None) };
        Ok(Some(Self { key, name: name.to_owned(), input: planner.input(settings, key, name)? }))
    }

    fn has_json_lines(&self) -> bool {
        let name = self.name.to_ascii_lowercase();
        [".jsonl", ".ndjson", ".json"].iter().any(|ending| name.ends_with(ending))
    }

    fn read(&self, finished: &Finished, tokenizer: &Tokenizer) -> Result<Document> {
        let size = match &self.input {
            Input::Source(source) => source.size(),
            Input::Output(node, path) => finished.content(*node, path.as_str())?.size(),
        };
        ensure!(size <= MAX_BYTES, "it is larger than 1 GiB; name a file with a part of it");
        let bytes = finished.read_input(&self.input)?;
        match self.has_json_lines() {
            true => Document::of_json_lines(&bytes, tokenizer),
            false => Document::of_plain_text(&bytes),
        }
    }
}

/// Adds the node `id`, which tokenises `text` whole and keeps the first `limit` tokens, or all. An
/// empty text fails it. A checkpoint without a tokenizer fails at once.
pub fn add_tokens(
    graph: &Graph,
    id: String,
    text: Text,
    checkpoint: &Checkpoint,
    limit: Option<usize>,
) -> Result<NodeRef> {
    let files = TokenizerFiles::of(checkpoint)?;
    let node = Node::new(id, "llm tokens", crate::logic::TEXT)
        .setting("tokens", limit.map_or("all".to_owned(), |limit| limit.to_string()))
        .setting("json lines", text.has_json_lines())
        .input(text.key, &text.input);
    Ok(graph.add(files.declare(node), move |run| {
        let tokenizer = files.open()?;
        let tokens =
            text.read(run, &tokenizer).and_then(|document| document.tokens(&tokenizer, limit));
        let tokens = tokens.with_context(|| format!("cannot use the text {}", text.name))?;
        let bytes: Vec<_> = tokens.iter().map(|token| token.to_le_bytes()).collect();
        run.output_bytes(TOKENS, bytes.as_flattened())?;
        run.set_facts(&TokenCount { tokens: tokens.len() })
    }))
}

/// The token ids of a `node` that [`add_tokens`] added.
pub fn read_tokens(finished: &Finished, node: NodeRef) -> Result<Vec<u32>> {
    let bytes = finished.read(node, TOKENS)?;
    Ok(bytes.as_chunks().0.iter().map(|token| u32::from_le_bytes(*token)).collect())
}
