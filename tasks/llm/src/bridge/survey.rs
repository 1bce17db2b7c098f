//! What a converter would do with a model, learnt at planning time and remembered.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use mlkiln_cache::{CacheKey, Digest, Source};
use mlkiln_plan::Settings;
use serde::{Deserialize, Serialize};

use super::Conversion;
use super::server::{Refusal, Server};
use crate::options::{Options, Strategy};

/// Words of a converter's complaint, and the key that it is about.
const CULPRITS: &[(&str, &str)] = &[
    ("max_pixels", "max_pixels"),
    ("max_shape", "max_pixels"),
    ("use a seq_length", "seq_length"),
    ("wrong model", "model"),
    ("set quantize type", "quantize"),
    ("mismatch with", "quantize"),
    ("Unsupported model type", "model"),
    ("GGUF architecture", "model"),
];

/// The driver's answer.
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
    /// Some families always are.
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
    /// Those whose values went into the converter's state.
    pub reads: Vec<String>,
    /// A fingerprint of each attribute of the converter.
    pub state: BTreeMap<String, String>,
    /// The generators. Each can run alone.
    pub groups: Vec<String>,
    /// In upstream's order.
    pub pieces: Vec<Listed>,
}

/// A piece that the converter would compile.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    /// For `model_deploy.py`.
    pub flags: Vec<String>,
    /// False if another piece holds the same weights.
    pub counts: bool,
}

impl Conversion {
    /// The survey, from the cache if it is there. It is found in two steps, like a group's result.
    pub fn survey(&self, settings: &Settings) -> Result<Survey> {
        let model = &self.model;
        let layout: Vec<_> =
            model.layout.iter().map(|(name, file)| (name, file.digest())).collect();
        let tools = self.server.tools().map(|tool| tool.digest());
        let config = model.config.as_ref().map(Source::digest);
        let asked = (&self.flags, self.trust_remote_code);
        let declared = Digest::of_value(
            "survey",
            &(Server::driver(), tools, asked, layout, model.shapes, config),
        );
        let reads_key = CacheKey::of("bridge survey reads 1", &declared);
        let key = |reads: &[String]| {
            let digest = |name| model.tensors.get(name).map(Source::digest);
            CacheKey::of(
                "bridge survey 1",
                &(declared, reads.iter().map(digest).collect::<Vec<_>>()),
            )
        };
        if let Some(reads) = self.store.recall::<Vec<String>>(reads_key)?
            && let Some(survey) = self.store.recall(key(&reads))?
        {
            return Ok(survey);
        }

        let reply = self.ask(None, None)?;
        let survey: Survey = match reply.result() {
            Ok(survey) => survey,
            Err(error) => {
                mlkiln_exec::detail("Printed", reply.log());
                return Err(blame(settings, error));
            }
        };
        let read = survey.reads.iter().filter_map(|name| model.tensors.get(name));
        read.chain(model.layout.values()).try_for_each(Source::check_unchanged)?;
        self.store.remember(key(&survey.reads), &survey)?;
        self.store.remember(reads_key, &survey.reads)?;
        Ok(survey)
    }
}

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
            anyhow::anyhow!("{error}\ncheck the model's configuration; -v shows where it stopped")
        }
    }
}

/// The command line of `llm_convert.py` for `options`, without the model and the output folder.
pub fn flags(options: &Options) -> Vec<String> {
    let pipeline = options.distribute_strategy == Strategy::Pipeline;
    // With a history, upstream derives the length of a prompt and refuses to be told it.
    let prompt = if options.use_history_kv { 0 } else { options.max_input_length };
    let mut flags = vec![
        format!("--seq_length={}", options.seq_length),
        format!("--q_group_size={}", options.q_group_size),
        format!("--chip={}", options.chip),
        format!("--num_core={}", options.num_core),
        format!("--num_device={}", options.num_device),
        format!("--distribute_strategy={}", if pipeline { "pp" } else { "tp" }),
        format!("--max_input_length={prompt}"),
        format!("--chunk_length={}", options.chunk_length),
        format!("--lora_max_rank={}", options.lora_max_rank),
        format!("--audio_length={}", options.audio_length),
    ];
    flags.extend(options.quantize.map(|mode| format!("--quantize={mode}")));
    flags
        .extend(options.max_pixels.map(|[width, height]| format!("--max_pixels={width},{height}")));
    let switches = [
        ("--symmetric", options.symmetric),
        ("--dynamic", options.dynamic),
        ("--use_history_kv", options.use_history_kv),
        ("--do_sample", options.do_sample),
        ("--embedding_disk", options.embedding_disk),
    ];
    flags.extend(switches.into_iter().filter(|switch| switch.1).map(|switch| switch.0.to_owned()));
    flags
}

impl Survey {
    /// Fails if a piece would be compiled in a way that mlkiln cannot reproduce.
    pub fn check_flags(&self, settings: &Settings) -> Result<()> {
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
