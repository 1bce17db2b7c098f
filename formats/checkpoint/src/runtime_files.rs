//! Which files of a model the runtime needs: its configuration, tokenizer and chat template.
//!
//! They are shipped with the bmodel, so a file is left out unless it is known to be one of them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::json;

/// The configuration, under the names that transformers, ModelScope and quantisers give it.
const CONFIGURATION: &[&str] = &[
    "config.json",
    "configuration.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
];
/// Parts of the names of the files of a tokenizer and a chat template.
const TOKENIZER_PARTS: &[&str] =
    &["tokenizer", "vocab", "merges", "added_tokens", "special_tokens", "chat_template", "tekken"];
/// The endings of a tokenizer's own formats.
const TOKENIZER_FORMATS: &[&str] = &[".model", ".tiktoken"];
/// The starts of the names of files that go wherever the model goes.
const NOTICES: &[&str] = &["readme", "license", "licence", "notice", "use_policy"];
/// The folders whose files may be needed too.
pub const FOLDERS: &[&str] = &["additional_chat_templates", "tokenizer"];
/// The tokenizer's settings, which may hold the chat template.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The files that may hold an image processor's settings. transformers 5 writes the second.
const IMAGE_PROCESSOR: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// Whether the file at `path` below the model's folder is needed, whatever the other files say.
pub fn is_needed(path: &str) -> bool {
    let name = match path.split_once('/') {
        Some((folder, name)) if FOLDERS.contains(&folder) && !name.contains('/') => name,
        Some(_) => return false,
        None => path,
    };
    let name = name.to_ascii_lowercase();
    let ends_in = |endings: &[&str]| endings.iter().any(|end| name.ends_with(end));
    let is_named = TOKENIZER_PARTS.iter().any(|part| name.contains(part));
    !name.starts_with('.')
        && (CONFIGURATION.contains(&name.as_str())
            || ends_in(TOKENIZER_FORMATS)
            || ends_in(&[".jinja"])
            || (is_named && ends_in(&[".json", ".txt"]))
            || name.starts_with("tokenizer.model.v")
            || NOTICES.iter().any(|start| name.starts_with(start)))
}

/// Whether a needed file holds a tokenizer's tokens.
pub fn is_vocabulary(name: &str) -> bool {
    ["tokenizer.json", "tekken.json"].contains(&name)
        || name.contains("vocab")
        || TOKENIZER_FORMATS.iter().any(|end| name.ends_with(end))
}

/// Whether a needed file belongs to the tokenizer or the chat template.
pub fn is_of_tokenizer(name: &str) -> bool {
    is_vocabulary(name) || TOKENIZER_PARTS.iter().any(|part| name.contains(part))
}

/// What the top level of a model's folder has for the runtime.
pub struct Found {
    /// The Python files that an `auto_map` names, and those that they import.
    pub code: BTreeSet<String>,
    /// What a runtime would look for in vain: "tokenizer", "chat template" or an image processor's file.
    pub missing: Vec<String>,
}

/// Looks through the files `names`. `read` gives at most so many bytes from the start of one.
pub fn survey(
    names: &BTreeSet<String>,
    read: impl Fn(&str, u64) -> Result<Vec<u8>>,
) -> Result<Found> {
    let needed: Vec<_> = names.iter().filter(|name| is_needed(name)).collect();
    for name in &needed {
        ensure!(
            read(name, json::LFS_POINTER.len() as u64)? != json::LFS_POINTER,
            "{name} is a Git LFS pointer; run `git lfs pull` in its folder"
        );
    }
    let text = |name: &str| {
        anyhow::Ok(String::from_utf8_lossy(&read(name, json::MAX_BYTES)?).into_owned())
    };
    let mut missing = Vec::new();
    if !needed.iter().any(|name| is_vocabulary(name)) {
        missing.push("tokenizer".to_owned());
    }
    let has_template = names.iter().any(|name| name.contains("chat_template"))
        || (names.contains(TOKENIZER_CONFIG)
            && text(TOKENIZER_CONFIG)?.contains("\"chat_template\""));
    if !has_template {
        missing.push("chat template".to_owned());
    }
    let has_tower =
        names.contains(json::CONFIG) && text(json::CONFIG)?.contains("\"vision_config\"");
    if has_tower && !IMAGE_PROCESSOR.iter().any(|name| names.contains(*name)) {
        missing.push(IMAGE_PROCESSOR[0].to_owned());
    }

    let mut modules = Vec::new();
    if names.iter().any(|name| name.ends_with(".py")) {
        for name in needed.iter().filter(|name| name.ends_with("config.json")) {
            let bytes = read(name, json::MAX_BYTES)?;
            let config = json::parse(|_| Ok(bytes.clone()), bytes.len() as u64);
            let config = config.with_context(|| format!("cannot read {name}"))?;
            modules.extend(config.get("auto_map").map(mapped_modules).unwrap_or_default());
        }
    }
    let mut code = BTreeSet::new();
    while let Some(module) = modules.pop() {
        let file = format!("{module}.py");
        if names.contains(&file) && code.insert(file.clone()) {
            modules.extend(text(&file)?.lines().filter_map(relative_import));
        }
    }
    Ok(Found { code, missing })
}

/// The modules of the classes in an `auto_map`, each of which is written `[REPOSITORY--]MODULE.CLASS`.
fn mapped_modules(map: &Value) -> Vec<String> {
    match map {
        Value::Object(entries) => entries.values().flat_map(mapped_modules).collect(),
        Value::Array(items) => items.iter().flat_map(mapped_modules).collect(),
        Value::String(class) => {
            let local = class.rsplit("--").next().and_then(|class| class.split('.').next());
            local.into_iter().map(str::to_owned).collect()
        }
        _ => Vec::new(),
    }
}

/// The module of a line `from .MODULE import NAME` or `from . import MODULE`.
fn relative_import(line: &str) -> Option<String> {
    let mut words = line.trim_start().strip_prefix("from .")?.split_whitespace();
    words.find(|word| *word != "import").map(str::to_owned)
}
