//! A model's tokenizer, chat template and end tokens, from the files that are delivered in `config/`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::DateTime;
use mlkiln_cache::Source;
use mlkiln_checkpoint::json;
use mlkiln_graph::Node;
use mlkiln_plan::Problem;
use serde_json::{Map, Value};
use tokenizers::{DecodeOptions, EncodeOptions};

use super::chat::ChatTemplate;
use crate::checkpoint::Checkpoint;

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_AS_JSON: &str = "chat_template.json";
const GENERATION_CONFIG: &str = "generation_config.json";
/// The files that decide the tokens of a text.
const TEXT_FILES: [&str; 5] =
    [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_AS_JSON];

/// The files of a [`Tokenizer`], not yet read.
#[derive(Clone)]
pub struct TokenizerFiles {
    /// The model's name, for messages.
    model: String,
    files: BTreeMap<&'static str, Source>,
    /// `vocab_size` and `eos_token_id` of config.json.
    vocab: Option<u64>,
    end_tokens: Value,
}

/// Turns text into a model's tokens and back.
pub struct Tokenizer {
    files: TokenizerFiles,
    pipeline: tokenizers::Tokenizer,
}

impl TokenizerFiles {
    /// Fails unless `checkpoint` has a tokenizer in the form that can be read.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let names = TEXT_FILES.into_iter().chain([GENERATION_CONFIG]);
        let found =
            names.filter_map(|name| Some((name, checkpoint.config_files.get(name)?.clone())));
        let files: BTreeMap<_, _> = found.collect();
        let model = checkpoint.name.clone();
        if !files.contains_key(TOKENIZER) {
            bail!(
                Problem::new(format_args!(
                    "{model} has no {TOKENIZER}, so no text can be tokenised"
                ))
                .help(
                    "copy it from the base model, or write it with transformers: \
                 AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
                )
            );
        }
        let nested =
            |key| checkpoint.config.get("text_config")?.get(key).filter(|it| !it.is_null());
        let stated = |key| nested(key).or(checkpoint.config.get(key));
        let vocab = stated("vocab_size").and_then(Value::as_u64);
        let end_tokens = stated("eos_token_id").cloned().unwrap_or_default();
        Ok(Self { model, files, vocab, end_tokens })
    }

    /// Keys `node` on all that decides the tokens of a text.
    pub fn declare(&self, node: Node) -> Node {
        let node = node.setting("vocab_size", self.vocab.unwrap_or_default());
        TEXT_FILES.into_iter().fold(node, |node, name| match self.files.get(name) {
            Some(source) => node.source(name, source),
            None => node.absent(name),
        })
    }

    /// Reads the tokenizer.
    pub fn open(&self) -> Result<Tokenizer> {
        let text = self.text(TOKENIZER)?.unwrap_or_default();
        let pipeline = tokenizers::from_str(&text).map_err(|error| {
            anyhow!(
                "{}/{TOKENIZER} is no tokenizer ({error}); copy it from the base model",
                self.model
            )
        })?;
        Ok(Tokenizer { files: self.clone(), pipeline })
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let bytes = self.files.get(name).map(Source::read).transpose()?;
        Ok(bytes.map(|bytes| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
    }

    /// The entries of a JSON file, or none if it is absent.
    fn json(&self, name: &str) -> Result<Map<String, Value>> {
        let Some(source) = self.files.get(name) else { return Ok(Map::new()) };
        json::parse(|_| source.read(), source.size())
            .with_context(|| format!("cannot use {}/{name}", self.model))
    }

    /// The texts of `bos_token`, `eos_token` and the like.
    fn special_tokens(&self) -> Result<BTreeMap<String, String>> {
        let entries = self.json(SPECIAL_TOKENS)?.into_iter().chain(self.json(TOKENIZER_CONFIG)?);
        let named = entries.filter(|(name, _)| name.ends_with("_token"));
        let text = |token: Value| Some(token.get("content").unwrap_or(&token).as_str()?.to_owned());
        Ok(named.filter_map(|(name, token)| Some((name, text(token)?))).collect())
    }

    /// The chat template, or the default one among several.
    fn template(&self) -> Result<Option<String>> {
        if let Some(template) = self.text(TEMPLATE)? {
            return Ok(Some(template.replace("\r\n", "\n")));
        }
        let mut stated = self.json(TOKENIZER_CONFIG)?.remove("chat_template");
        if stated.as_ref().is_none_or(Value::is_null) {
            stated = self.json(TEMPLATE_AS_JSON)?.remove("chat_template");
        }
        let template = match &stated {
            Some(Value::Array(all)) => {
                all.iter().find(|one| one["name"] == "default").map(|one| &one["template"])
            }
            one => one.as_ref(),
        };
        Ok(template.and_then(Value::as_str).map(str::to_owned))
    }
}

impl Tokenizer {
    /// The tokens of `text`, and if asked those that the tokenizer adds by itself.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions::default()
            .with_add_special_tokens(add_special_tokens)
            .without_padding()
            .without_truncation();
        let encodings =
            self.pipeline.encode(text, &options).wait().map_err(|error| anyhow!(error))?;
        let tokens: Vec<_> =
            encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect();
        if let (Some(highest), Some(vocab)) = (tokens.iter().max(), self.files.vocab) {
            ensure!(
                u64::from(*highest) < vocab,
                "the tokenizer gives the token {highest}, but {} has only {vocab}; \
                 check that its {TOKENIZER} and its weights belong to one model",
                self.files.model
            );
        }
        Ok(tokens)
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.pipeline.decode(tokens, &DecodeOptions::default()).map_err(|error| anyhow!(error))
    }

    /// Whether the model has a [chat template](Self::chat_template).
    pub fn has_chat_template(&self) -> Result<bool> {
        Ok(self.files.template()?.is_some())
    }

    /// The model's chat template, for which it is `now`.
    pub fn chat_template(&self, now: DateTime) -> Result<ChatTemplate> {
        let source = self.files.template()?.with_context(|| {
            format!(
                "{} has no chat template; put one into its folder as {TEMPLATE}",
                self.files.model
            )
        })?;
        ChatTemplate::new(&source, &self.files.special_tokens()?, now)
    }

    /// The tokens that end an answer: the tokenizer's `eos_token`, and the `eos_token_id` of
    /// generation_config.json, or else of config.json.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let stated = self.files.json(GENERATION_CONFIG)?.remove("eos_token_id");
        let stated = stated.as_ref().filter(|ids| !ids.is_null()).unwrap_or(&self.files.end_tokens);
        let ids = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
        let ids = ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
        let named = self.files.special_tokens()?.remove("eos_token");
        Ok(ids.chain(named.and_then(|token| self.pipeline.token_to_id(&token))).collect())
    }
}
