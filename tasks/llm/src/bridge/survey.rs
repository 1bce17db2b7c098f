//! `TARGET:survey`: sets upstream's converter up, and lists what it would make of a model.

use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_graph::{Estimate, Graph, NodeRef};
use mlkiln_plan::Settings;
use serde::{Deserialize, Serialize};

use super::conversion::{Conversion, note_reads};
use super::server::Refusal;
use crate::options::Options;

/// Nearly all of a survey is the start of Python with PyTorch.
const ESTIMATE: Estimate = Estimate { seconds: 6.0, memory: 600 << 20, disk: 0 };

/// Words of a converter's complaint, and the key that it is about.
const CULPRITS: &[(&str, &str)] = &[
    ("max_pixels", "max_pixels"),
    ("max_shape", "max_pixels"),
    ("use a seq_length", "seq_length"),
    ("`max_input_length`", "max_input_length"),
    ("cannot quantise", "quantize"),
    ("wrong model", "model"),
    ("config.json", "model"),
    ("GPTQ or AWQ", "model"),
    ("set quantize type", "quantize"),
    ("mismatch with", "quantize"),
    ("Unsupported model type", "model"),
    ("GGUF architecture", "model"),
];

/// The facts of `TARGET:survey`.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    /// The converter's class.
    pub converter: String,
    pub model_type: String,
    pub layers: u64,
    pub hidden: u64,
    pub vocab: u64,
    /// The mode of the blocks, which a pre-quantised checkpoint decides.
    pub quantize: String,
    /// Whether the blocks take prompts of any length. Some families always do.
    pub dynamic: bool,
    /// Whether the family shapes its embedding and lm_head in a way of its own.
    pub own_ends: bool,
    /// How the model differs from upstream's.
    pub corrected: Vec<String>,
    /// All tensors of the checkpoint.
    pub tensors: Vec<String>,
    /// Pickled tensors that are another name for an earlier one.
    pub copies: Vec<String>,
    /// Tensors that the model itself would not use.
    pub unneeded: Vec<String>,
    /// The tensors whose values were read while the converter was set up.
    pub reads: Vec<String>,
    /// The generators. Each can run alone.
    pub groups: Vec<String>,
    /// The pieces, in the order in which upstream combines them.
    pub pieces: Vec<Listed>,
}

/// A piece that the converter would compile.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// The piece's flags for `model_deploy.py`.
    pub flags: Vec<String>,
    /// False if another piece holds the same weights.
    pub counts: bool,
}

/// Adds the node. `settings` lets a refusal point at the key to change.
pub fn add(
    graph: &Graph,
    conversion: &Arc<Conversion>,
    settings: &Arc<Settings>,
    options: &Options,
) -> NodeRef {
    let node = conversion.node(format!("{}:survey", settings.name()), "llm survey");
    let conversion = conversion.clone();
    let settings = settings.clone();
    let options = options.clone();
    graph.add(node.estimate(ESTIMATE), move |run| {
        let reply = conversion.ask(None, run.deadline())?;
        run.log(reply.log())?;
        let survey: Survey = reply.result().map_err(|error| blame(&settings, error))?;
        survey.check_flags(&settings)?;
        options.check_mode(&settings, &survey.quantize)?;
        note_reads(run, &survey.reads)?;
        run.set_facts(&survey)
    })
}

/// Turns the converter's refusal into a problem at the key that caused it, if that is known.
fn blame(settings: &Settings, error: anyhow::Error) -> anyhow::Error {
    let Some(Refusal(message)) = error.downcast_ref() else { return error };
    if message.contains("Weights only load failed") {
        let problem = settings.problem(
            "model",
            "the model's .bin files hold more than tensors, so loading them would run code",
        );
        return problem.help("write `trust_remote_code = true` if you trust the checkpoint").into();
    }
    match CULPRITS.iter().find(|(words, _)| message.contains(words)) {
        Some((_, "model")) => {
            let families = "docs/families.md lists the families and formats that can be converted";
            settings.problem("model", &error).help(families).into()
        }
        Some((_, key)) => settings.problem(key, &error).into(),
        None => {
            anyhow::anyhow!("{error}\ncheck the model's configuration")
        }
    }
}

impl Survey {
    /// Fails if a piece would be compiled in a way that mlkiln cannot reproduce.
    fn check_flags(&self, settings: &Settings) -> Result<()> {
        if self.pieces.iter().any(|piece| piece.flags.iter().any(|word| word == "auto")) {
            let problem =
                settings.problem("quantize", "this model does not say how it is to be quantised");
            bail!(problem.help(
                "set `quantize`: w4bf16 or w4f16 for 4-bit weights, w8bf16 or w8f16 for 8-bit ones"
            ));
        }
        self.pieces
            .iter()
            .try_for_each(|piece| mlkiln_tpu::Deploy::from_flags(&piece.flags).map(drop))
    }
}
