//! The text in a user's file: all of a plain file, or the `text` or `messages` of each JSON line.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::tokenizer::Tokenizer;

/// Far above any text that can be measured or calibrated on.
pub const MAX_BYTES: u64 = 1 << 30;
/// So many bytes for each wanted token are tokenised before the whole of a long text is.
const GENEROUS_BYTES_PER_TOKEN: usize = 16;
/// Cutting a text may change its last tokens. So many are not trusted.
const TOKENS_NEAR_A_CUT: usize = 4096;
/// What a chat template gets as today's date, so that tokens do not depend on the day.
const DATE: jiff::civil::DateTime = jiff::civil::datetime(2025, 1, 1, 0, 0, 0, 0);
const EXAMPLE: &str =
    r#"each line must be like {"text": "…"} or {"messages": [{"role": "user", "content": "…"}]}"#;

/// A text that is not blank.
pub struct Document {
    text: String,
    /// A chat template writes the special tokens with which a text starts by itself.
    starts_with_chat: bool,
}

impl Document {
    pub fn of_plain_text(bytes: &[u8]) -> Result<Self> {
        Self::new(decode(bytes)?, false)
    }

    /// Each `text` is followed by an empty line, unless it is the last. Each conversation is as the
    /// chat template writes it.
    pub fn of_json_lines(bytes: &[u8], tokenizer: &Tokenizer) -> Result<Self> {
        let mut text = String::new();
        let mut starts_with_chat = None;
        let mut separator = "";
        let mut template = None;
        for (line, number) in decode(bytes)?.lines().zip(1..) {
            if line.trim().is_empty() {
                continue;
            }
            let record: Value = serde_json::from_str(line).map_err(|error| {
                let cause = error.to_string().replace("line 1 ", "");
                anyhow!("line {number} is not JSON ({cause}); {EXAMPLE}")
            })?;
            text += separator;
            let is_chat = match (&record["messages"], &record["text"]) {
                (Value::Null, Value::String(plain)) => {
                    text += plain;
                    false
                }
                (Value::Array(messages), _) if are_messages(messages) => {
                    let in_line = || format!("in the `messages` of line {number}");
                    let template = match &mut template {
                        Some(known) => known,
                        unknown => {
                            unknown.insert(tokenizer.chat_template(DATE).with_context(in_line)?)
                        }
                    };
                    text += &template.render(messages, false).with_context(in_line)?;
                    true
                }
                (Value::Null, _) => bail!("line {number} has no `text` or `messages`; {EXAMPLE}"),
                _ => {
                    bail!("the `messages` of line {number} lack a `role` or a `content`; {EXAMPLE}")
                }
            };
            starts_with_chat.get_or_insert(is_chat);
            separator = if is_chat { "" } else { "\n\n" };
        }
        Self::new(text, starts_with_chat == Some(true))
    }

    fn new(text: String, starts_with_chat: bool) -> Result<Self> {
        ensure!(
            !text.trim().is_empty(),
            "it is empty; fill it with text like what the model will read"
        );
        Ok(Self { text, starts_with_chat })
    }

    /// The first `limit` tokens of the whole text, or all.
    pub fn tokens(&self, tokenizer: &Tokenizer, limit: Option<usize>) -> Result<Vec<u32>> {
        let encode = |text| tokenizer.encode(text, !self.starts_with_chat);
        let Some(limit) = limit else { return encode(&self.text) };
        let enough = limit + TOKENS_NEAR_A_CUT;
        let cut = self.text.floor_char_boundary(enough * GENEROUS_BYTES_PER_TOKEN);
        let mut tokens = encode(&self.text[..cut])?;
        if tokens.len() < enough && cut < self.text.len() {
            tokens = encode(&self.text)?;
        }
        tokens.truncate(limit);
        Ok(tokens)
    }
}

/// A message that calls a tool may have no content.
fn are_messages(messages: &[Value]) -> bool {
    let has_body =
        |message: &Value| ["content", "tool_calls"].iter().any(|key| message.get(key).is_some());
    !messages.is_empty()
        && messages.iter().all(|message| message["role"].is_string() && has_body(message))
}

/// UTF-8 or marked UTF-16, with any line ends.
fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let is_bad = |letter| letter == '\0' || (is_malformed && letter == char::REPLACEMENT_CHARACTER);
    if let Some(at) = text.find(is_bad) {
        let line = text[..at].matches('\n').count() + 1;
        bail!("line {line} is not UTF-8 text; save the file as plain text in UTF-8");
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
