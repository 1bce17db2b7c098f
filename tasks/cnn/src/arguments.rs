//! A target's settings as the arguments of tpu_mlir's scripts.
//!
//! A node is keyed on its arguments, so a step gets only those that it uses. The scripts paste
//! arguments into shell commands unquoted, so each is checked to mean itself there.

use anyhow::{Result, bail};
use mlkiln_graph::Node;
use mlkiln_plan::{Problem, Settings};

use crate::keys::KEYS;

/// Flags that cannot be passed through, and why.
#[rustfmt::skip]
const REFUSED: &[(&[&str], &str)] = &[
    (&["mlir", "model_def", "test_result", "test_reference", "processor", "o"], "mlkiln sets it"),
    (
        &["model_data", "model_extern", "pruning", "path_yaml", "tune_list",
          "post_process", "pre_qtable", "layer_group_config", "use_io_alone_config", "lghash_dir"],
        "it names a file that would be in no cache key",
    ),
    (&["data_list"], "name the list as `dataset`"),
    (&["ip", "pwd", "cuda", "debug_cmd", "cache_skip"], "its effect depends on the machine"),
    (&["not_gen_bmodel", "not_inference", "help", "h", "version", "V"], "an output would be missing"),
    (&["fazzy_match"], "the comparison passes whatever the result is"),
    (
        &["we", "bc", "sq", "smc", "search"],
        "it writes more than a table; set `mixed_precision`, or run that once by hand and name \
         the results as `calibration_table` and `quantize_table`",
    ),
];

/// Flags with their values, and further words.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    flags: Vec<(&'static str, Option<String>)>,
    passed: Vec<String>,
}

impl Arguments {
    /// The arguments of `model_transform.py`, without the files and the shapes.
    pub fn transform(settings: &Settings) -> Result<Self> {
        let mut arguments = Self::passed_through(settings, "transform_args")?;
        arguments.flags.push(("model_name", Some(model_name(settings)?)));
        arguments.copy(settings, &["output_names"])?;
        arguments.copy(settings, &["pixel_format", "channel_format", "resize_dims"])?;
        arguments.copy(settings, &["keep_aspect_ratio", "keep_ratio_mode"])?;
        arguments.copy(settings, &["pad_value", "pad_type"])?;
        let channels = channels(settings);
        for (key, neutral) in [("mean", 0.0), ("scale", 1.0)] {
            let values = match numbers(settings, key)?[..] {
                [] => vec![neutral; channels],
                [all] => vec![all; channels],
                // tpu_mlir's own examples give three numbers for gray, and it takes the first.
                ref values if values.len() == channels || channels == 1 => values.to_vec(),
                _ => bail!(settings.problem(
                    key,
                    format_args!(
                        "`{key}` needs one number, or one for each of {channels} channels"
                    )
                )),
            };
            arguments.flags.push((key, Some(joined(&values))));
        }
        if settings.has("test_input") {
            arguments.copy(settings, &["excepts"])?;
        }
        Ok(arguments)
    }

    /// The arguments of `run_calibration.py`, without the files.
    pub fn calibration(settings: &Settings) -> Result<Self> {
        let mut arguments = Self::passed_through(settings, "calibration_args")?;
        arguments.copy(settings, &["input_num", "tune_num", "cali_method"])?;
        Ok(arguments)
    }

    /// The arguments of `model_deploy.py`, without the files.
    pub fn deploy(settings: &Settings) -> Result<Self> {
        let mut arguments = Self::passed_through(settings, "deploy_args")?;
        arguments
            .copy(settings, &["chip", "quantize", "num_core", "quant_input", "quant_output"])?;
        arguments.copy(settings, &["fuse_preprocess", "customization_format"])?;
        if settings.has("customization_format") && !settings.flag("fuse_preprocess") {
            let message = "`customization_format` needs `fuse_preprocess = true`";
            bail!(settings.problem("customization_format", message));
        }
        if settings.text("quantize") == Some("int8") {
            arguments.copy(settings, &["asymmetric"])?;
        }
        Ok(arguments)
    }

    /// The arguments with which `model_deploy.py` compares its stages on `test_input`.
    pub fn comparison(settings: &Settings) -> Result<Self> {
        let mut arguments = Self::default();
        for key in ["tolerance", "correctness"] {
            let Some(limits) = limits(settings, key)? else { continue };
            if settings.has("test_input") {
                arguments.flags.push((key, Some(joined(&limits))));
            } else if key != "tolerance" || !settings.flag("check") {
                let message = format!("`{key}` would check nothing without a `test_input`");
                bail!(settings.problem(key, message).help("name an image, .npy or .npz file"));
            }
        }
        if settings.has("test_input") {
            arguments.copy(settings, &["excepts", "compare_all", "skip_validation"])?;
        }
        Ok(arguments)
    }

    /// Keys `node` on each argument by its name, so that an explanation can say which one changed.
    pub fn declare(&self, node: Node) -> Node {
        let node = self.flags.iter().fold(node, |node, (name, value)| {
            node.setting(*name, value.as_deref().unwrap_or("true"))
        });
        match self.passed.is_empty() {
            true => node,
            false => node.setting("further arguments", self.passed.join(" ")),
        }
    }

    /// The words of the command line. A value is attached, since it may start with a minus.
    pub fn words(&self) -> Vec<String> {
        let word = |(name, value): &(&str, Option<String>)| match value {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{name}"),
        };
        self.flags.iter().map(word).chain(self.passed.iter().cloned()).collect()
    }

    /// Adds each of `keys` that has a value as the flag of the same name.
    fn copy(&mut self, settings: &Settings, keys: &[&'static str]) -> Result<()> {
        let values = settings.to_json();
        for &key in keys {
            let text = |value: &serde_json::Value| {
                let text = value.as_str().map_or_else(|| value.to_string(), String::from);
                check_plain(settings, key, &text).map(|()| text)
            };
            match values.get(key) {
                None | Some(serde_json::Value::Bool(false)) => {}
                Some(serde_json::Value::Bool(true)) => self.flags.push((key, None)),
                Some(serde_json::Value::Array(items)) if items.is_empty() => {}
                Some(serde_json::Value::Array(items)) => {
                    let items = items.iter().map(text).collect::<Result<Vec<_>, _>>()?;
                    self.flags.push((key, Some(items.join(","))));
                }
                Some(value) => self.flags.push((key, Some(text(value)?))),
            }
        }
        Ok(())
    }

    /// The words of the list `key`, which go to a script as they are.
    fn passed_through(settings: &Settings, key: &str) -> Result<Self> {
        let mut passed = Vec::new();
        for written in settings.texts(key) {
            for word in written.split_whitespace() {
                check_plain(settings, key, word)?;
                if let Some(reason) = refusal(key, word) {
                    let message = format!("`{word}` cannot be passed through");
                    bail!(settings.item_problem(key, written, message).help(reason));
                }
                passed.push(word.to_owned());
            }
        }
        Ok(Self { flags: Vec::new(), passed })
    }
}

/// How many channels an image has in the target's `pixel_format`.
pub fn channels(settings: &Settings) -> usize {
    match settings.text("pixel_format") {
        Some("gray") => 1,
        Some("rgba") => 4,
        _ => 3,
    }
}

/// Why `word` cannot stand in the list `key`, if it cannot.
fn refusal(key: &str, word: &str) -> Option<String> {
    let name = word.split('=').next()?;
    let name = name.strip_prefix("--").or_else(|| name.strip_prefix('-')?.get(..1))?;
    if let Some((_, reason)) = REFUSED.iter().find(|(names, _)| names.contains(&name)) {
        return Some((*reason).to_owned());
    }
    // These flags mean something else to these scripts than the keys do.
    let is_its_own =
        matches!((key, name), ("transform_args", "tolerance") | ("calibration_args", "chip"));
    let is_key = KEYS.iter().any(|known| known.name == name);
    (is_key && !is_its_own).then(|| format!("set the key `{name}` instead"))
}

/// Refuses `text` unless a shell would take it as one word that means itself.
fn check_plain(settings: &Settings, key: &str, text: &str) -> Result<(), Problem> {
    let Some(odd) = text.chars().find(|&c| !c.is_alphanumeric() && !"_-+=.,:/@".contains(c)) else {
        return Ok(());
    };
    let problem = settings.item_problem(key, text, format_args!("`{key}` cannot hold {odd:?}"));
    Err(problem
        .help("tpu_mlir hands it to a shell, so only letters, digits and _-+=.,:/@ are safe"))
}

/// The name that is written, or else the model file's. It becomes a part of file names.
pub fn model_name(settings: &Settings) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    let is_valid = |name: &str| {
        name.chars().all(is_plain) && (1..=64).contains(&name.len()) && !name.starts_with('-')
    };
    match settings.text("model_name") {
        Some(name) if is_valid(name) => Ok(name.to_owned()),
        Some(_) => bail!(settings.problem(
            "model_name",
            "`model_name` must be 1 to 64 letters, digits, `_` and `-`, and not start with `-`"
        )),
        None => {
            let file = settings.text("model").and_then(|path| path.rsplit('/').next());
            let stem = file.and_then(|file| file.split(".onnx").next()).unwrap_or_default();
            let name = stem.replace(|c| !is_plain(c), "_");
            Ok(if is_valid(&name) { name } else { "model".to_owned() })
        }
    }
}

/// The least cosine and Euclidean similarity that `key` gives, if it is set.
pub fn limits(settings: &Settings, key: &str) -> Result<Option<[f64; 2]>, Problem> {
    match numbers(settings, key)?[..] {
        [] if !settings.has(key) => Ok(None),
        [a, b] if a.abs() <= 1.0 && b.abs() <= 1.0 => Ok(Some([a, b])),
        _ => Err(settings
            .problem(key, format_args!("`{key}` needs two numbers up to 1"))
            .help("the least cosine and Euclidean similarity, such as [0.99, 0.9]")),
    }
}

/// A list of numbers, which may also be written as upstream does: `"0.99,0.9"`.
pub fn numbers(settings: &Settings, key: &str) -> Result<Vec<f64>, Problem> {
    let Some(text) = settings.text(key) else {
        return Ok(settings.float(key).map_or_else(|| settings.floats(key), |only| vec![only]));
    };
    let number = |word: &str| word.trim().parse().ok().filter(|number: &f64| number.is_finite());
    let numbers: Option<_> = text.split(',').map(number).collect();
    numbers.ok_or_else(|| settings.problem(key, format_args!("`{key}` must be a list of numbers")))
}

fn joined(numbers: &[f64]) -> String {
    numbers.iter().map(f64::to_string).collect::<Vec<_>>().join(",")
}
