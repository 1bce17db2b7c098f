//! Which front end converts a model.

use anyhow::{Result, bail};
use mlkiln_plan::Settings;

use crate::checkpoint::Checkpoint;
use crate::native;
use crate::options::Frontend;

/// The version of tpu_mlir whose converters the Rust front end is tested to agree with.
pub const PROVEN_VERSION: &str = "1.30.2";

/// Each `model_type` that the converters of [`PROVEN_VERSION`] know.
#[rustfmt::skip]
pub const MODEL_TYPES: &[&str] = &[
    "chatglm", "deepseek2-ocr", "deepseek2ocr", "falcon_perception", "gemma3", "gemma4", "glm4v",
    "internvl_chat", "janus", "lfm2_vl", "llama", "locateanything", "minicpm", "minicpmv",
    "minicpmv4_6", "mllama", "paddleocr_vl", "phi3", "qwen2", "qwen2_5_omni", "qwen2_5_vl",
    "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_asr", "qwen3_vl",
    "step_robotics", "unlimited-ocr", "unlimitedocr",
];

/// Why upstream's converters are needed for a checkpoint, or for a GGUF file if there is none.
pub fn obstacle(checkpoint: Option<&Checkpoint>) -> Option<String> {
    checkpoint.map_or_else(|| Some("a GGUF file".to_owned()), native::obstacle)
}

/// Whether the bridge converts the model. Fails if nothing can, before any Python is installed.
pub fn is_bridged(
    settings: &Settings,
    frontend: Frontend,
    checkpoint: Option<&Checkpoint>,
    toolchain: &str,
) -> Result<bool> {
    let proven = toolchain == PROVEN_VERSION;
    if let Some(family) = checkpoint.and_then(Checkpoint::model_type)
        && proven
        && !MODEL_TYPES.contains(&family)
    {
        let message =
            format_args!("tpu_mlir {toolchain} has no converter for model_type {family:?}");
        bail!(
            settings
                .problem("model", message)
                .help(format_args!("it knows {}", MODEL_TYPES.join(", ")))
        );
    }
    match (frontend, obstacle(checkpoint)) {
        (Frontend::Native, Some(obstacle)) => {
            let message = format_args!("the Rust front end cannot convert {obstacle}");
            bail!(
                settings
                    .problem("frontend", message)
                    .help("remove `frontend`, and upstream's converter is used")
            )
        }
        (Frontend::Native, None) => Ok(false),
        (Frontend::Upstream, _) => Ok(true),
        (Frontend::Auto, obstacle) => Ok(obstacle.is_some() || !proven),
    }
}
