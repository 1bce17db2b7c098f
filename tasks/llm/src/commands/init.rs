//! `mlkiln init`: writes a commented Build.toml for a model.

use std::fmt::Write as _;
use std::io::{ErrorKind, Write as _};

use anyhow::{Result, bail};
use clap::{ArgMatches, Args, FromArgMatches, Parser};
use mlkiln_exec::{status, warn};
use mlkiln_plan::commands::{Host, ModelCommand};
use mlkiln_plan::{FILE_NAME, Problem};

use super::flags::{self, Flags, Keys, header, model_name, target_name, toml};
use crate::keys::KEYS;
use crate::native::Family;
use crate::plan;
use crate::reader::Opened;
use crate::route::converter_for;
use crate::summary::Summary;

pub const COMMAND: ModelCommand = ModelCommand {
    flags: Arguments::augment_args,
    run: |host, given| run(host, given).map_err(flags::in_flags),
};

/// The keys that are shown with an example if they were not given.
const EXAMPLES: &[(&str, &str)] = &[
    ("q_group_size", "64"),
    ("chip", "\"bm1684x\""),
    ("max_input_length", "0"),
    ("dynamic", "true"),
    ("use_history_kv", "true"),
    ("do_sample", "true"),
    ("embedding_disk", "true"),
    ("runtime", "\"own\""),
];

#[derive(Args)]
struct Arguments {
    /// A folder, a .gguf file or hf:ORG/NAME; or llm_convert.py and its arguments, in quotes or not
    #[arg(value_name = "MODEL")]
    words: Vec<String>,
    /// Print the file instead of writing it
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    flags: Flags,
}

/// A command line that was pasted as one word.
#[derive(Parser)]
#[command(name = "llm_convert.py", no_binary_name = true)]
struct Pasted {
    #[command(flatten)]
    flags: Flags,
}

fn run(host: &dyn Host, given: &ArgMatches) -> Result<()> {
    let arguments = Arguments::from_arg_matches(given)?;
    let root = host.folder()?;
    let mut keys = given_keys(&arguments)?;
    let model = keys.model()?.to_owned();
    let name = target_name(&model_name(&root, &model));

    // Reading the model takes a project, and a project takes a `seq_length`.
    let mut probe = keys.merged_with(&Keys::default());
    probe.set_default("seq_length", 1);
    let project = probe.project(host, &name)?;
    let opened = Opened::new(flags::finder(&*project), false)?;
    let summary = opened.summary()?;
    keys.complete(&opened, &summary);

    // What is written must be what `build` accepts.
    let project = keys.project(host, &name)?;
    let finder = flags::finder(&*project);
    plan::check(finder, &opened)?;
    converter_for(finder.settings, &summary.family, finder.settings.pair("max_pixels"))?;
    let text = build_file(&name, &summary, &keys)?;
    if arguments.print || arguments.flags.dry_run {
        host.answer(&text.trim_end());
        return Ok(());
    }
    let path = root.join(FILE_NAME);
    match fs_err::File::create_new(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let problem = Problem::new(format_args!("{} exists already", path.display()));
            bail!(problem.help(format_args!("to add this model to it, append what --print prints")))
        }
        file => file?.write_all(text.as_bytes())?,
    }
    status("Created", format_args!("{FILE_NAME} with the target {name}; run `mlkiln build`"));
    Ok(())
}

/// The keys of the flags, and of the words before them.
fn given_keys(arguments: &Arguments) -> Result<Keys> {
    let is_script = |word: &String| word.rsplit('/').next() == Some("llm_convert.py");
    let mut words = arguments.words.clone();
    if let [line] = &words[..]
        && let Ok(split) = shell_words::split(line)
        && split.iter().any(is_script)
    {
        words = split;
    }
    let pasted = match (words.iter().position(is_script), &words[..]) {
        (Some(script), _) => &words[script + 1..],
        (None, []) => &[],
        (None, [_]) if arguments.flags.keys.get("model").is_none() => {
            &[format!("--model={}", words[0])]
        }
        (None, _) => {
            bail!(Problem::new("more than one model is named").help("name one, with or without -m"))
        }
    };
    let pasted = Pasted::try_parse_from(pasted).map_err(|error| {
        let text = error.to_string();
        Problem::new(text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })?;
    if [&arguments.flags, &pasted.flags].iter().any(|flags| flags.out_dir.is_some()) {
        warn("--out_dir is left out: a target's outputs go to out/NAME/");
    }
    Ok(arguments.flags.keys.merged_with(&pasted.flags.keys))
}

/// The text of the Build.toml.
fn build_file(name: &str, summary: &Summary, keys: &Keys) -> Result<String> {
    let mut text = format!(
        "# `mlkiln build` compiles this {} model into out/{name}/.\n\
         # The keys are the long flags of llm_convert.py.\n\n{}\n",
        summary.family,
        header(name)
    );
    for key in flags::keys() {
        if let Some(value) = keys.get(key.name) {
            writeln!(text, "# {}\n{} = {}", key.about, key.name, toml(value))?;
        }
    }
    text.push('\n');
    for key in flags::keys().filter(|key| keys.get(key.name).is_none()) {
        if let Some((_, example)) = EXAMPLES.iter().find(|row| row.0 == key.name) {
            writeln!(text, "# {}\n# {} = {example}", key.about, key.name)?;
        }
    }
    for (name, example) in quality_examples(summary, keys) {
        if let Some(key) = KEYS.iter().find(|key| key.name == name && keys.get(name).is_none()) {
            writeln!(text, "# {}\n# {name} = {example}", key.about)?;
        }
    }
    let table = header(name).replace(']', "");
    write!(
        text,
        "\n# A variant is the same target but for some keys, and shares all work that it can.\n\
         # {table}.variant.edge]\n# chip = \"bm1688\"\n"
    )?;
    Ok(text)
}

/// The keys that make a quantised model better or faster, as far as they apply to this one.
fn quality_examples(summary: &Summary, keys: &Keys) -> Vec<(&'static str, String)> {
    let is_awq = summary.quantisation.as_ref().is_some_and(|stated| stated.method == "awq");
    let is_bf16 = match keys.get("quantize").and_then(|mode| mode.as_str()) {
        None | Some("auto") => summary.dtype.as_deref() == Some("bfloat16") && !is_awq,
        Some(mode) => mode.ends_with("bf16"),
    };
    let half = if is_bf16 { "bf16" } else { "f16" };
    let text =
        summary.quantisation.is_none().then(|| ("calibration_text", "\"samples.txt\"".into()));
    let pieces = ("quantize_pieces", format!("{{ lm_head = \"w8{half}\" }}"));
    let is_native = Family::find(&summary.family).is_some();
    text.into_iter().chain([pieces]).filter(|_| is_native).collect()
}
