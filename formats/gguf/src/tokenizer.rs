//! A file's vocabulary as the tokenizer files of transformers, which give llama.cpp's tokens.
//!
//! llama.cpp has two kinds that matter here: `gpt2`, byte pairs with a list of merges, and `llama`,
//! SentencePiece with a score for each token. Both become a BPE model in tokenizer.json.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::header::{Metadata, whole_metadata};
use crate::pre_tokenizers::{self, PreTokenizer};

/// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: &str = "2";
const CONTROL: &str = "3";
const USER_DEFINED: &str = "4";
/// The tokens at which llama.cpp ends an answer, whatever the file says.
const END_TOKENS: &[&str] =
    &["<|eot_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|eom_id|>", "<|end_of_text|>"];
/// Limits on SentencePiece's tokens, each of which is cut at every place to find its merges. Real ones
/// have at most 48 bytes, and 2 MB together.
const MAX_PIECE_BYTES: usize = 256;
const MAX_PIECES_BYTES: usize = 8 << 20;
/// What stands for a space in SentencePiece.
const SPACE: &str = "\u{2581}";

/// What a runtime needs to turn text into tokens.
#[derive(Default)]
pub struct Files {
    /// The files' contents, by name.
    pub contents: BTreeMap<&'static str, Vec<u8>>,
    /// What a runtime would look for in vain: "chat template", or "tokenizer" and why.
    pub missing: Vec<String>,
}

/// The files for the vocabulary in the bytes of a `header`.
pub fn files(header: &[u8]) -> Result<Files> {
    let metadata = whole_metadata(header)?;
    let vocabulary = Vocabulary(&metadata);
    let mut files = Files::default();
    let template = metadata.get("tokenizer.chat_template").and_then(|values| values.first());
    match template {
        Some(text) => drop(files.contents.insert("chat_template.jinja", text.clone().into())),
        None => files.missing.push("chat template".to_owned()),
    }
    let model = vocabulary.text("model").unwrap_or("none");
    let pre = vocabulary.text("pre").filter(|name| !name.is_empty()).unwrap_or("default");
    let (mut tokenizer, starts_by_default) = match (model, pre_tokenizers::find(pre)) {
        _ if vocabulary.list("tokens").is_empty() => return Ok(files.without("")),
        ("llama", _) => (vocabulary.sentencepiece()?, true),
        ("gpt2", Some(pre)) => (vocabulary.byte_pairs(pre), pre.is_like_llama3),
        ("gpt2", None) => return Ok(files.without(&format!(" of a known `pre` (it is {pre:?})"))),
        _ => return Ok(files.without(&format!(" of a known `model` (it is {model:?})"))),
    };
    let start =
        vocabulary.special("bos").filter(|_| vocabulary.flag("add_bos_token", starts_by_default));
    let end = vocabulary.special("eos").filter(|_| vocabulary.flag("add_eos_token", false));
    tokenizer["version"] = "1.0".into();
    tokenizer["added_tokens"] = vocabulary.added_tokens();
    tokenizer["post_processor"] = surrounding(start, end);
    let name = |role| vocabulary.special(role).map(|(_, token)| token);
    let settings = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": name("bos"),
        "eos_token": name("eos"),
        "pad_token": name("padding"),
        "add_bos_token": start.is_some(),
        "add_eos_token": end.is_some(),
        "clean_up_tokenization_spaces": false,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": template,
    });
    files.contents.extend([
        ("tokenizer.json", serde_json::to_vec(&tokenizer)?),
        ("tokenizer_config.json", serde_json::to_vec_pretty(&settings)?),
        ("generation_config.json", serde_json::to_vec_pretty(&vocabulary.generation())?),
    ]);
    Ok(files)
}

impl Files {
    fn without(mut self, which: &str) -> Self {
        self.missing.push(format!("tokenizer{which}"));
        self
    }
}

/// A token's number and text.
type Token<'a> = (usize, &'a str);

/// The keys of the metadata that start with `tokenizer.ggml.`.
#[derive(Clone, Copy)]
struct Vocabulary<'a>(&'a Metadata);

impl<'a> Vocabulary<'a> {
    fn list(self, key: &str) -> &'a [String] {
        self.0.get(&format!("tokenizer.ggml.{key}")).map_or(&[], Vec::as_slice)
    }

    fn text(self, key: &str) -> Option<&'a str> {
        self.list(key).first().map(String::as_str)
    }

    fn flag(self, key: &str, default: bool) -> bool {
        self.text(key).map_or(default, |value| value == "true")
    }

    fn tokens(self) -> impl Iterator<Item = Token<'a>> {
        self.list("tokens").iter().map(String::as_str).enumerate()
    }

    /// Of two equal tokens the later counts, as in llama.cpp.
    fn numbers(self) -> BTreeMap<&'a str, usize> {
        self.tokens().map(|(id, token)| (token, id)).collect()
    }

    /// The token with a role such as `bos`. SentencePiece has defaults for three.
    fn special(self, role: &str) -> Option<Token<'a>> {
        let default = ["unknown", "bos", "eos"].iter().position(|known| *known == role);
        let id = match self.text(&format!("{role}_token_id")) {
            Some(id) => id.parse().ok()?,
            None => default.filter(|_| self.text("model") == Some("llama"))?,
        };
        Some((id, self.list("tokens").get(id)?))
    }

    /// The tokens that are found in a text before it is cut into words.
    fn added_tokens(self) -> Value {
        let typed = self.tokens().zip(self.list("token_type"));
        let added = typed.filter(|((_, token), kind)| {
            [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind.as_str()) && !token.is_empty()
        });
        let describe = |((id, token), kind): (Token, &String)| {
            json!({
                "id": id, "content": token, "special": kind != USER_DEFINED,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        };
        added.map(describe).collect()
    }

    fn generation(self) -> Value {
        let stated = ["eos", "eot", "eom"].into_iter().filter_map(|role| self.special(role));
        let mut ends = Vec::new();
        for (id, _) in stated.chain(self.numbers_of(END_TOKENS)) {
            if !ends.contains(&id) {
                ends.push(id);
            }
        }
        let id = |role| self.special(role).map(|(id, _)| id);
        json!({"bos_token_id": id("bos"), "eos_token_id": ends, "pad_token_id": id("padding")})
    }

    fn numbers_of(self, texts: &[&str]) -> impl Iterator<Item = Token<'a>> {
        self.tokens().filter(|(_, token)| texts.contains(token)).take(texts.len())
    }

    fn byte_pairs(self, pre: &PreTokenizer) -> Value {
        let numbers = self.numbers();
        // tokenizer.json cannot hold a merge from or to anything but tokens.
        let usable = |merge: &&String| {
            let has = |token: &str| numbers.contains_key(token);
            merge.split_once(' ').is_some_and(|(left, right)| {
                has(left) && has(right) && !right.contains(' ') && has(&[left, right].concat())
            })
        };
        let merges: Vec<_> = self.list("merges").iter().filter(usable).collect();
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
        });
        let cuts = pre.patterns.iter().map(|pattern| {
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        });
        let steps: Vec<_> = cuts.chain([bytes.clone()]).collect();
        json!({
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes,
            "model": {
                "type": "BPE", "ignore_merges": pre.is_like_llama3, "vocab": numbers, "merges": merges,
            },
        })
    }

    fn sentencepiece(self) -> Result<Value> {
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", SPACE)];
        let mut decoders =
            vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.flag("add_space_prefix", true) {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let numbers = self.numbers();
        Ok(json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "type": "BPE", "byte_fallback": true, "fuse_unk": true,
                "unk_token": self.special("unknown").map(|(_, token)| token),
                "merges": self.merges_by_score(&numbers)?,
                "vocab": numbers,
            },
        }))
    }

    /// SentencePiece joins the two neighbours that make the token with the best score. Among equal
    /// scores, as in a run of spaces, it goes from the left, so the longest left half comes first.
    fn merges_by_score(self, numbers: &BTreeMap<&'a str, usize>) -> Result<Vec<[&'a str; 2]>> {
        let lengths = || self.tokens().map(|(_, token)| token.len());
        ensure!(
            lengths().max() <= Some(MAX_PIECE_BYTES)
                && lengths().sum::<usize>() <= MAX_PIECES_BYTES,
            "its tokens have more than {MAX_PIECE_BYTES} bytes each, or {} MB together",
            MAX_PIECES_BYTES >> 20
        );
        let scores = self.list("scores");
        let mut merges = Vec::new();
        for (&token, &id) in numbers {
            let score = scores.get(id).and_then(|score| score.parse().ok()).unwrap_or(0_f32);
            let halves =
                token.char_indices().skip(1).map(|(at, _)| <[_; 2]>::from(token.split_at(at)));
            let known =
                halves.filter(|halves| halves.iter().all(|half| numbers.contains_key(half)));
            merges.extend(known.map(|halves| (score, halves)));
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1[0].len().cmp(&a.1[0].len())));
        Ok(merges.into_iter().map(|(_, halves)| halves).collect())
    }
}

/// The step that puts a text between the `start` and `end` tokens.
fn surrounding(start: Option<Token>, end: Option<Token>) -> Value {
    if start.or(end).is_none() {
        return Value::Null;
    }
    let special = |(_, token): Token| json!({"SpecialToken": {"id": token, "type_id": 0}});
    let around = |text: &str| {
        let text = json!({"Sequence": {"id": text, "type_id": 0}});
        start.map(special).into_iter().chain([text]).chain(end.map(special)).collect::<Vec<_>>()
    };
    let described = |(id, token)| (token, json!({"id": token, "ids": [id], "tokens": [token]}));
    let tokens: BTreeMap<_, _> = start.into_iter().chain(end).map(described).collect();
    let pair = [around("A"), around("B")].concat();
    json!({"type": "TemplateProcessing", "single": around("A"), "pair": pair, "special_tokens": tokens})
}
