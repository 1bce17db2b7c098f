//! How text is cut into words before byte pairs are merged. A file only names its way, in
//! `tokenizer.ggml.pre`; the patterns are llama.cpp's knowledge.

/// One way to cut text.
pub struct PreTokenizer {
    /// Its names, separated by white space.
    names: &'static str,
    /// Each pattern cuts the pieces that those before it left.
    pub patterns: &'static [&'static str],
    /// Whether a word that is a token is taken whole, and a text starts with the start token unless the
    /// file says otherwise. The two go together in every row.
    pub is_like_llama3: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// llama.cpp tells capitals from small letters only in ASCII.
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[^\P{L}a-z]*[^\P{L}A-Z]+|[^\r\n\p{L}\p{N}]?[^\P{L}a-z]+[^\P{L}A-Z]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const fn plain(names: &'static str, patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, is_like_llama3: false }
}

const ALL: &[PreTokenizer] = &[
    plain("default", &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]),
    plain("gpt-2 phi-2 olmo gigachat mellum trillion a.x-4.0", &[GPT2]),
    plain("smollm starcoder refact command-r codeshell minerva-7b", &[r"\p{N}", GPT2]),
    plain("qwen2 deepseek-r1-qwen megrez stablelm2 kormo", &[QWEN2]),
    plain("dbrx smaug-bpe", &[LLAMA3]),
    PreTokenizer {
        is_like_llama3: true,
        ..plain("llama3 llama-v3 llama-bpe falcon3 pixtral midm-2.0", &[LLAMA3])
    },
    PreTokenizer { is_like_llama3: true, ..plain("tekken", &[TEKKEN]) },
];

/// The way of this name.
pub fn find(name: &str) -> Option<&'static PreTokenizer> {
    ALL.iter().find(|row| row.names.split_whitespace().any(|known| known == name))
}
