//! The demo programs of sophgo/LLM-TPU, and which bmodels each can run.
//!
//! A program that meets a bmodel it was not written for crashes, or gives wrong tokens with no error.
//! The table is read from each program's `chat.cpp`; `docs/runtimes.md` shows it.

use anyhow::{Result, bail};
use mlkiln_plan::{Problem, Settings};
use mlkiln_tpu::Chip;

use self::Feature::{
    Dynamic, EmbeddingDisk, History, Lora, Pipeline, Sampling, ShortPrompt, TensorParallel, V7Chip,
};
use crate::options::Options;

const KEY: &str = "runtime";
/// The value of `runtime` for a program that is not in the table.
const OWN: &str = "own";

/// Something about a bmodel that a program must be written for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Feature {
    V7Chip,
    TensorParallel,
    Pipeline,
    EmbeddingDisk,
    Lora,
    History,
    Dynamic,
    ShortPrompt,
    Sampling,
}

impl Feature {
    /// The features of a target's bmodel, each unless an earlier one implies it.
    fn all_of(options: &Options) -> Vec<Self> {
        let without_history = !options.use_history_kv;
        let features = [
            (V7Chip, options.chip == Chip::Bm1690),
            (TensorParallel, options.devices_per_net() > 1),
            (Pipeline, options.is_pipeline()),
            (EmbeddingDisk, options.embedding_disk),
            (Lora, options.lora_max_rank > 0),
            (History, options.use_history_kv),
            (Dynamic, without_history && options.dynamic),
            (ShortPrompt, without_history && options.max_input_length < options.seq_length),
            (Sampling, options.do_sample),
        ];
        features.into_iter().filter(|row| row.1).map(|row| row.0).collect()
    }

    /// The key that asks for it, the setting in words, and why a program that lacks it fails.
    #[rustfmt::skip]
    fn words(self) -> [&'static str; 3] {
        match self {
            V7Chip => ["chip", "chip = \"bm1690\"", "that chip has a runtime of its own"],
            TensorParallel => ["num_device", "`num_device` above 1 with \"tp\"", "every net has inputs for each device"],
            Pipeline => ["distribute_strategy", "distribute_strategy = \"pp\"", "each device has a bmodel of its own"],
            EmbeddingDisk => ["embedding_disk", "`embedding_disk`", "the bmodel has no embedding nets to run"],
            Lora => ["lora_max_rank", "`lora_max_rank`", "adapters must be loaded into the bmodel"],
            History => ["use_history_kv", "`use_history_kv`", "a prompt must be read in chunks"],
            Dynamic => ["dynamic", "`dynamic`", "the blocks have no mask input to write"],
            ShortPrompt => ["max_input_length", "`max_input_length` below `seq_length`", "the context is longer than the embedding's shape says"],
            Sampling => ["do_sample", "`do_sample`", "lm_head gives logits, for greedy_head and sample_head"],
        }
    }
}

/// One demo program.
#[derive(Debug)]
struct Program {
    /// The values of `runtime` that mean this program. Each is a folder below `models/`, and the
    /// first is the one that is shown.
    names: &'static [&'static str],
    /// The values of `model_type` whose nets it knows.
    families: &'static [&'static str],
    /// The features that a bmodel may have.
    accepts: &'static [Feature],
    /// The feature that a bmodel must have.
    needs: Option<Feature>,
}

/// The names of a model's usual program: the model's folder, and the program's own.
macro_rules! python_demo {
    ($model:literal) => {
        &[$model, concat!($model, "/python_demo")]
    };
}

const fn program(
    names: &'static [&'static str],
    families: &'static [&'static str],
    accepts: &'static [Feature],
) -> Program {
    Program { names, families, accepts, needs: None }
}

/// The families that have the plain nets of a language model, and no others.
const TEXT: &[&str] = &[
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "minicpm",
    "qwen2_moe",
    "qwen3_moe",
    "phi3",
    "gemma3_text",
];
const QWEN3_5: &[&str] = &["qwen3_5", "qwen3_5_moe"];
/// What the programs accept that follow tpu_mlir's whole contract for one device.
const CURRENT: &[Feature] = &[History, Dynamic, ShortPrompt, Sampling];

#[rustfmt::skip]
const PROGRAMS: &[Program] = &[
    program(&["Qwen3", "Qwen3/python_demo", "Qwen3/cpp_demo"], TEXT, CURRENT),
    program(python_demo!("MiniCPM4"), TEXT, &[ShortPrompt, Sampling]),
    program(python_demo!("Qwen2_5"), TEXT, &[Sampling]),
    program(python_demo!("Llama3"), TEXT, &[]),
    program(&["Qwen3/python_demo_v7"], TEXT, &[ShortPrompt]).needing(V7Chip),
    // Phi-3's takes two of the nets to be the sampling heads, and then takes lm_head's result for a token.
    program(python_demo!("Phi-3"), &[], &[]),
    program(python_demo!("ChatGLM3"), &["chatglm"], &[]).needing(Sampling),
    program(python_demo!("Llama3_2-Vision"), &["mllama"], &[]).needing(Sampling),
    program(python_demo!("Gemma3"), &["gemma3"], &[Sampling]),
    program(python_demo!("Gemma4"), &["gemma4"], &[Dynamic, ShortPrompt, Sampling]),
    program(python_demo!("GLM4V"), &["glm4v"], &[Sampling]),
    program(python_demo!("InternVL3"), &["internvl_chat"], &[ShortPrompt, Sampling]),
    program(python_demo!("LocateAnything"), &["locateanything"], &[Dynamic, ShortPrompt, Sampling]),
    program(python_demo!("Falcon-Perception"), &["falcon_perception"], &[]),
    program(python_demo!("MiniCPMV4"), &["minicpmv"], &[Sampling]),
    program(python_demo!("MiniCPMV4_6"), &["minicpmv4_6"], CURRENT),
    program(python_demo!("Qwen2_VL"), &["qwen2_vl"], &[Sampling]),
    program(python_demo!("Qwen2_5_VL"), &["qwen2_5_vl"], &[ShortPrompt, Sampling]),
    program(python_demo!("Qwen2_5_Omni"), &["qwen2_5_omni"], &[ShortPrompt, Sampling]),
    program(python_demo!("Qwen3_ASR"), &["qwen3_asr"], &[ShortPrompt]),
    program(python_demo!("Qwen3_VL"), &["qwen3_vl"], CURRENT),
    program(&["Qwen3_VL/cpp_demo_pp"], &["qwen3_vl"], CURRENT).needing(Pipeline),
    program(python_demo!("Qwen3_5"), QWEN3_5, CURRENT),
    program(&["Qwen3_5/cpp_demo_pp"], QWEN3_5, CURRENT).needing(Pipeline),
    program(python_demo!("Step3_VL"), &["step_robotics"], &[Dynamic, ShortPrompt]),
];

/// The most names of one program.
const MAX_NAMES: usize = 3;

/// The values that `runtime` takes. An error lists only the first few dozen, so each program's first
/// name comes before any other name.
pub const NAMES: &[&str] = {
    /// A list with room to spare, and the number of names in it.
    const FOUND: ([&str; MAX_NAMES * PROGRAMS.len()], usize) = {
        let mut names = [OWN; _];
        let mut count = 1;
        let mut index = 0;
        while index < names.len() {
            let own = PROGRAMS[index % PROGRAMS.len()].names;
            let round = index / PROGRAMS.len();
            if round < own.len() {
                names[count] = own[round];
                count += 1;
            }
            index += 1;
        }
        (names, count)
    };
    FOUND.0.split_at(FOUND.1).0
};

/// Why a program cannot run a bmodel.
#[derive(Debug, PartialEq)]
enum Misfit {
    Family,
    Has(Feature),
    Lacks(Feature),
}

impl Program {
    fn name(&self) -> &'static str {
        self.names[0]
    }

    const fn needing(self, feature: Feature) -> Self {
        Self { needs: Some(feature), ..self }
    }

    /// All that keeps it from running a bmodel.
    fn misfits(&self, family: &str, features: &[Feature]) -> Vec<Misfit> {
        if !self.families.contains(&family) {
            return vec![Misfit::Family];
        }
        let unknown = features
            .iter()
            .filter(|&&feature| !self.accepts.contains(&feature) && self.needs != Some(feature));
        let lacking = self.needs.filter(|needed| !features.contains(needed));
        lacking.map(Misfit::Lacks).into_iter().chain(unknown.copied().map(Misfit::Has)).collect()
    }
}

/// The names of the programs that can run a target of `family`. Fails if the one that `runtime` names
/// cannot, or if none can and `runtime` is not "own".
pub fn fitting(settings: &Settings, options: &Options, family: &str) -> Result<Vec<&'static str>> {
    let features = Feature::all_of(options);
    let misfits = |program: &Program| program.misfits(family, &features);
    let fitting = PROGRAMS.iter().filter(|program| misfits(program).is_empty());
    let fitting: Vec<_> = fitting.map(|program| program.name()).collect();
    let chosen = settings.text(KEY);
    // Without a choice, the program that comes nearest tells what to change.
    let is_candidate = |program: &&Program| match chosen {
        Some(name) => program.names.contains(&name),
        None => program.families.contains(&family),
    };
    let nearest = PROGRAMS.iter().filter(is_candidate).map(misfits).min_by_key(Vec::len);
    match nearest.unwrap_or(vec![Misfit::Family]).first() {
        Some(misfit) if chosen != Some(OWN) => bail!(refusal(settings, family, misfit, &fitting)),
        _ => Ok(fitting),
    }
}

fn refusal(settings: &Settings, family: &str, misfit: &Misfit, fitting: &[&str]) -> Problem {
    let subject = match settings.text(KEY) {
        Some(name) => format!("Sophgo's demo program {name} cannot run"),
        None => "none of Sophgo's demo programs that mlkiln knows can run".to_owned(),
    };
    let (key, what, change) = match *misfit {
        Misfit::Family => ("model", format!("the nets of model_type {family:?}"), None),
        Misfit::Has(feature) => {
            let [key, setting, why] = feature.words();
            (
                key,
                format!("this model with {setting}, where {why}"),
                Some(format!("change `{key}`")),
            )
        }
        Misfit::Lacks(feature) => {
            let [_, setting, _] = feature.words();
            (KEY, format!("this model without {setting}"), Some(format!("set {setting}")))
        }
    };
    let others = (!fitting.is_empty()).then(|| format!("use one that can: {}", fitting.join(", ")));
    let own = format!("write {KEY} = \"{OWN}\" if a program of your own runs it");
    let ways: Vec<_> = change.into_iter().chain(others).chain([own]).collect();
    settings.problem(key, format_args!("{subject} {what}")).help(ways.join("; or "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::converters::Converter;

    #[test]
    fn each_family_is_one_that_is_converted() {
        for family in PROGRAMS.iter().flat_map(|program| program.families) {
            assert!(Converter::find(family).is_some(), "{family}");
        }
    }

    #[test]
    fn the_manual_has_the_same_table() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/runtimes.md");
        let manual = std::fs::read_to_string(path).unwrap();
        for program in PROGRAMS {
            let start = format!("| `{}` |", program.name());
            let row = manual.lines().find(|line| line.starts_with(&start)).expect(&start);
            let marks: Vec<_> = row.split('|').skip(3).take(4).map(str::trim).collect();
            let expected = [ShortPrompt, Dynamic, History, Sampling].map(|feature| match program {
                Program { needs: Some(needed), .. } if *needed == feature => "needed",
                Program { accepts, .. } if accepts.contains(&feature) => "yes",
                _ => "no",
            });
            assert_eq!(marks, expected, "{row}");
        }
    }
}
