//! A small real tokenizer with a chat template, for any model of at least 258 tokens.

use std::fs;
use std::path::Path;

use serde_json::{Map, json};

/// The token that starts every text. Each byte is the token of its own number.
pub const START: u32 = 256;
/// The token that ends an answer.
pub const END: u32 = 257;

const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}\
    {{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}\
    {% if add_generation_prompt %}assistant:{% endif %}";

/// Writes `tokenizer.json`, `tokenizer_config.json` and `chat_template.jinja` into `dir`.
pub fn write(dir: impl AsRef<Path>) {
    // A byte-level vocabulary spells the bytes that are not printable with letters from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
        _ => stand_ins.next().expect("the range has no end"),
    };
    let vocab: Map<_, _> = (0..=255).map(|byte| (spell(byte).to_string(), json!(byte))).collect();
    let special = |id, content| {
        json!({"id": id, "content": content, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let [first, second] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [special(START, "<s>"), special(END, "</s>")],
        "pre_tokenizer": bytes,
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, first], "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    let config = json!({"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"});
    for (name, text) in [
        ("tokenizer.json", tokenizer.to_string()),
        ("tokenizer_config.json", config.to_string()),
        ("chat_template.jinja", TEMPLATE.to_owned()),
    ] {
        fs::write(dir.as_ref().join(name), text).expect(name);
    }
}
