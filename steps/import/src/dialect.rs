//! Which dialect an MLIR file is in, found without any tool.

use anyhow::Result;
use mlkiln_cache::{CacheKey, Digest, Store};
use serde::{Deserialize, Serialize};

use crate::ends::FileEnds;

/// The first bytes of MLIR bytecode.
const BYTECODE_START: &[u8] = b"ML\xefR";

/// What is said of [`Dialect::OnnxMlir`], after the file's name.
pub const ONNX_MLIR: &str = "is in onnx-mlir's `onnx` dialect, which torch-mlir cannot read";
/// What to do about a file in [`Dialect::OnnxMlir`].
pub const ONNX_MLIR_HELP: &str = "set `model` to the .onnx file that it was made from";

/// An op's name and its first types lie within so many bytes; the rest may be a huge constant.
const LINE_START: usize = 1000;

/// The dialects that decide what must be done with a file. StableHLO is `Other`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    Torch,
    OnnxMlir,
    Other,
}

impl Dialect {
    /// The dialect of the file with this digest. It is read only the first time.
    pub fn of(
        store: &Store,
        digest: Digest,
        read: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let key = CacheKey::of("mlir dialect", &(crate::logic::LOWERING, digest));
        store.memo(key, || Ok(Self::detect(&read()?)))
    }

    pub fn detect(file: &[u8]) -> Self {
        let text = String::from_utf8_lossy(file);
        if file.starts_with(BYTECODE_START) {
            return if text.contains("!torch.") { Self::Torch } else { Self::Other };
        }
        let mut found = Self::Other;
        for line in text.lines() {
            let line = &line[..line.floor_char_boundary(LINE_START)];
            let code = line.split("//").next().unwrap_or_default();
            let op = code.split_once(" = ").map_or(code, |(_, op)| op);
            let op = op.trim_start().trim_start_matches('"');
            if code.contains("!torch.") || op.starts_with("torch_c.") {
                return Self::Torch;
            }
            if op.starts_with("onnx.") {
                found = Self::OnnxMlir;
            }
        }
        found
    }
}

/// Whether a file with these ends may be MLIR: bytecode, or text that starts as a module does.
pub fn may_be_mlir(ends: &FileEnds) -> bool {
    if ends.start.starts_with(BYTECODE_START) {
        return true;
    }
    if ends.start.contains(&0) || ends.end.contains(&0) {
        return false;
    }
    let start = String::from_utf8_lossy(&ends.start);
    let mut lines = start.trim_start_matches('\u{feff}').lines().map(str::trim_start);
    let Some(code) = lines.find(|line| !line.is_empty() && !line.starts_with("//")) else {
        return true;
    };
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
    let word = code.split(|c| !is_name(c)).next().unwrap_or_default();
    let is_op = word == "module" || (word.starts_with(char::is_alphabetic) && word.contains('.'));
    // The others start an alias, a type's alias, a generic op, a result and a block of resources.
    is_op || ["#", "!", "\"", "%", "{-#"].iter().any(|sign| code.starts_with(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ops_and_types_decide() {
        for (text, dialect) in [
            (r#"%0 = torch.operator "onnx.Relu"(%x) : (!torch.vtensor<[1],f32>)"#, Dialect::Torch),
            ("%0 = torch_c.get_next_seed : () -> i64", Dialect::Torch),
            (r#"%0 = "onnx.Conv"(%x, %w) : (tensor<1xf32>)"#, Dialect::OnnxMlir),
            ("  %0 = onnx.Constant dense<1> : tensor<i32>", Dialect::OnnxMlir),
            ("%0 = stablehlo.constant dense_resource<torch.float32> // !torch.int", Dialect::Other),
            (r#"%0 = stablehlo.abs %x : tensor<f32> loc("onnx.Abs")"#, Dialect::Other),
        ] {
            assert_eq!(Dialect::detect(text.as_bytes()), dialect, "{text}");
        }
    }
}
