//! `llm_convert.py`'s command line, for `convert` and `init`, as the keys of an `[llm.NAME]` table.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use mlkiln_plan::commands::{Host, Project};
use mlkiln_plan::{Problem, Problems, Setting, Type};
use serde_json::Value;

use crate::converters::Converter;
use crate::keys::KEYS;
use crate::location::Finder;
use crate::reader::{Opened, Stored};
use crate::summary::Summary;

/// The `seq_length` that is suggested: enough for a conversation, and little enough for every chip's memory.
const SEQ_LENGTH: u64 = 2048;
/// The keys that have a one-letter flag.
const SHORT: &[(&str, char)] = &[
    ("model", 'm'),
    ("seq_length", 's'),
    ("quantize", 'q'),
    ("q_group_size", 'g'),
    ("chip", 'c'),
    ("batch", 'b'),
];
/// Keys with their second name. That name is a key too, but gets no flag of its own.
const ALIASES: &[(&str, &str)] =
    &[("model", "model_path"), ("chip", "processor"), ("use_history_kv", "use_block_with_kv")];
/// The keys for which `llm_convert.py` reads a negative number as zero.
const CLAMPED: &[&str] = &[
    "q_group_size",
    "num_core",
    "max_input_length",
    "chunk_length",
    "lora_max_rank",
    "audio_length",
];
/// Keys that are refused, but have a hidden flag so that the error can say why.
const DEPRECATED: &[&str] =
    &["dynamic_vit", "input_length_list", "max_prefill_kv_length", "share_prompt", "qwen_asr"];
/// mlkiln's own keys that have a flag.
const OWN: &[&str] = &[
    "adapter",
    "allow_unread",
    "calibration_text",
    "calibration_tokens",
    "frontend",
    "trust_remote_code",
    "runtime",
];
/// The keys whose flag sets them to false, with that flag and its help.
const NEGATED: &[(&str, &str, &str)] = &[
    ("link", "no-link", "Compile every piece, instead of linking weights into templates"),
    ("adapter", "no-adapter", "Build the model without the adapter that lies in its folder"),
];

/// The flags that were given and that stand for keys of `[llm.NAME]`, with their values.
#[derive(Default)]
pub struct Keys(Vec<(&'static Setting, Value)>);

/// The whole command line.
#[derive(Args)]
#[command(infer_long_args = true, args_override_self = true, allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten)]
    pub keys: Keys,
    /// Where the outputs go [default: ./MODEL_CHIP_QUANTIZE]
    #[arg(short, long = "out_dir", value_name = "DIR")]
    pub out_dir: Option<PathBuf>,
    /// Changes nothing: every conversion resumes
    #[arg(long)]
    pub again: bool,
    /// Print the settings that would be used, and stop
    #[arg(long = "dry_run", alias = "dry-run")]
    pub dry_run: bool,
    /// Also write each piece's MLIR and bmodel, and keep the folder of a failed compile
    #[arg(long)]
    pub debug: bool,
    /// Print the versions of mlkiln and of its default toolchain
    #[arg(short = 'V', long = "version")]
    pub show_version: bool,
    // It takes the place of the global option, whose -q is --quantize here.
    /// Print only warnings and errors
    #[arg(long)]
    quiet: bool,
}

/// The keys that have a flag, in the table's order.
pub fn keys() -> impl Iterator<Item = &'static Setting> {
    let is_alias = |key: &Setting| ALIASES.iter().any(|(_, alias)| *alias == key.name);
    KEYS.iter()
        .filter(|key| !matches!(key.accepts, Type::Map(_) | Type::Table(_)))
        .filter(move |key| (key.is_offered() || DEPRECATED.contains(&key.name)) && !is_alias(key))
}

fn argument(key: &'static Setting) -> Arg {
    let short = SHORT.iter().find(|row| row.0 == key.name).map(|row| row.1);
    let alias = ALIASES.iter().find(|row| row.0 == key.name).map(|row| row.1);
    let about = key.about.trim_end_matches('.');
    let default = key.default_json().filter(|value| !value.is_boolean());
    let help = match default {
        Some(value) => format!("{about} [default: {}]", value.to_string().trim_matches('"')),
        None => about.to_owned(),
    };
    let argument = Arg::new(key.name).long(key.name).short(short).visible_aliases(alias).help(help);
    let argument = if OWN.contains(&key.name) {
        argument.help_heading("Not in llm_convert.py")
    } else {
        argument
    };
    match key.accepts {
        Type::Flag => argument.action(ArgAction::SetTrue),
        Type::Refused(_) => argument.num_args(0..=1).hide(true),
        Type::Integer(..) => argument.value_name("N").value_parser(value_parser!(i64)),
        Type::Choice(choices) => {
            argument.value_name("NAME").value_parser(PossibleValuesParser::new(choices))
        }
        Type::List(_) => argument.value_name("PATTERN").action(ArgAction::Append),
        Type::Pair => argument.value_name("W,H"),
        _ => argument.value_name("PATH"),
    }
}

/// The flags of a key. One that is true by default has only the flag that turns it off.
fn arguments(key: &'static Setting) -> Vec<Arg> {
    let Some(&(_, long, help)) = NEGATED.iter().find(|row| row.0 == key.name) else {
        return vec![argument(key)];
    };
    let off = Arg::new(long).long(long).action(ArgAction::SetTrue);
    let off = off.help(help).help_heading("Not in llm_convert.py");
    match key.accepts {
        Type::Flag => vec![off],
        _ => vec![argument(key).conflicts_with(long), off],
    }
}

fn value_of(key: &Setting, matches: &ArgMatches) -> Option<Value> {
    let negated = NEGATED.iter().find(|row| row.0 == key.name);
    Some(match key.accepts {
        _ if negated.is_some_and(|row| matches.get_flag(row.1)) => false.into(),
        Type::Flag if negated.is_some() => return None,
        Type::Flag => matches.get_flag(key.name).then_some(true)?.into(),
        Type::Refused(_) => matches.contains_id(key.name).then_some(true)?.into(),
        Type::Integer(..) => {
            let number = *matches.get_one::<i64>(key.name)?;
            if CLAMPED.contains(&key.name) { number.max(0) } else { number }.into()
        }
        Type::List(_) => matches.get_many::<String>(key.name)?.cloned().collect(),
        Type::Pair => {
            let text = matches.get_one::<String>(key.name)?;
            let numbers = text.split(',').map(|side| side.trim().parse::<u64>().ok());
            numbers.collect::<Option<Value>>().unwrap_or_else(|| text.clone().into())
        }
        _ => matches.get_one::<String>(key.name)?.clone().into(),
    })
}

impl Args for Keys {
    fn augment_args(command: Command) -> Command {
        command.args(keys().flat_map(arguments))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Keys {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(keys().filter_map(|key| Some((key, value_of(key, matches)?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|keys| *self = keys)
    }
}

impl Keys {
    /// What was given for the key `name`.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(key, _)| key.name == name).map(|entry| &entry.1)
    }

    /// Gives the key `name` a value, unless it has one.
    pub fn set_default(&mut self, name: &str, value: impl Into<Value>) {
        if self.get(name).is_none() {
            self.0.extend(keys().find(|key| key.name == name).map(|key| (key, value.into())));
        }
    }

    /// Gives the keys that a build needs the values that fit the model, unless they have one.
    pub fn complete(&mut self, opened: &Opened, summary: &Summary) {
        let limits = [summary.context, summary.window].into_iter().flatten();
        self.set_default("seq_length", limits.filter(|&most| most > 0).fold(SEQ_LENGTH, u64::min));
        self.set_default(
            "quantize",
            summary.suggested_mode(matches!(opened.stored, Stored::Gguf(_))),
        );
        let has_images = |converter: &&Converter| converter.pixel_multiple > 1;
        if let Some(converter) = Converter::find(&summary.family).filter(has_images) {
            self.set_default("max_pixels", converter.nearest_fit(converter.max_pixels).to_vec());
        }
    }

    /// The keys of both. Where both have a value, that of `self` counts.
    pub fn merged_with(&self, other: &Self) -> Self {
        let given = |key: &'static Setting| {
            Some((key, self.get(key.name).or(other.get(key.name))?.clone()))
        };
        Self(keys().filter_map(given).collect())
    }

    /// The model as it was written.
    pub fn model(&self) -> Result<&str> {
        match self.get("model").and_then(Value::as_str) {
            Some(model) => Ok(model),
            None => {
                bail!(Problem::new("no model is named").help("give one with -m (--model_path)"))
            }
        }
    }

    /// A project whose one target, `name`, has these keys. It has no files of its own.
    pub fn project<'a>(&self, host: &'a dyn Host, name: &str) -> Result<Box<dyn Project + 'a>> {
        let lines = self.0.iter().map(|(key, value)| format!("{} = {}\n", key.name, toml(value)));
        host.open(&format!("{}\n{}", header(name), lines.collect::<String>()))
    }
}

/// `error` for a user who gave flags: it names those instead of keys, and shows no line of a file.
pub fn in_flags(error: anyhow::Error) -> anyhow::Error {
    let reword = |problem: &Problem| {
        problem.reworded(|text| {
            let named = |text: String, key: &Setting| {
                text.replace(&format!("`{}`", key.name), &format!("`{}`", flag_of(key)))
            };
            keys().fold(with_flags_for_lines(text), named)
        })
    };
    if let Some(Problems(problems)) = error.downcast_ref() {
        return Problems(problems.iter().map(reword).collect()).into();
    }
    if let Some(problem) = error.downcast_ref() {
        return reword(problem).into();
    }
    // Any other error may name keys of the model's own files, so only its advice is reworded.
    let text = format!("{error:#}");
    let reworded = with_flags_for_lines(&text);
    if reworded == text { error } else { anyhow::Error::msg(reworded) }
}

fn flag_of(key: &Setting) -> String {
    format!("--{}", if key.name == "model" { "model_path" } else { key.name })
}

/// `text` with each `KEY = VALUE` as a flag.
fn with_flags_for_lines(text: &str) -> String {
    let mut pieces = text.split(" = ");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for value in pieces {
        let start = text.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_').len();
        let Some(key) = keys().find(|key| key.name == &text[start..]) else {
            text = format!("{text} = {value}");
            continue;
        };
        text.truncate(start);
        let negated = NEGATED.iter().find(|row| row.0 == key.name).zip(value.strip_prefix("false"));
        let list = value.strip_prefix('[').and_then(|value| value.split_once(']'));
        text += &match (negated, value.strip_prefix("true"), list) {
            (Some((row, rest)), ..) => format!("--{}{rest}", row.1),
            (_, Some(rest), _) => format!("{}{rest}", flag_of(key)),
            (.., Some((items, rest))) => {
                format!("{} {}{rest}", flag_of(key), items.replace(", ", ","))
            }
            _ => format!("{} {value}", flag_of(key)),
        };
    }
    text
}

/// What finds the model of a project that [`Keys::project`] has made.
pub fn finder(project: &dyn Project) -> Finder<'_> {
    let planner = project.planner();
    Finder { planner, settings: &planner.file().targets()[0].settings }
}

/// The line that opens the target `name`.
pub fn header(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    format!("[llm.{}]", if is_bare { name.to_owned() } else { toml(&name.into()) })
}

/// A key's value as TOML. Strings, numbers and truth values are spelled as in JSON.
pub fn toml(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(toml).collect::<Vec<_>>().join(", "))
        }
        value => value.to_string().replace('\x7f', "\\u007f"),
    }
}

/// What `llm_convert.py` names its files after: the last part of the model's path, in small letters.
pub fn model_name(root: &Path, model: &str) -> String {
    let path = match mlkiln_plan::strip_hub_prefix(model) {
        Some(spec) => PathBuf::from(spec.split('@').next().unwrap_or(spec)),
        None if Path::new(model).file_name().is_some() => PathBuf::from(model),
        None => root.join(model).canonicalize().unwrap_or_default(),
    };
    path.file_name().map_or("model".into(), |name| name.to_string_lossy().to_lowercase())
}

/// A name for the target of the model `model_name`.
pub fn target_name(model_name: &str) -> String {
    let stem = model_name.strip_suffix(".gguf").unwrap_or(model_name).chars().take(40);
    let name: String =
        stem.map(|c| if c.is_alphanumeric() || c == '_' { c } else { '-' }).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("model").to_owned()
}
