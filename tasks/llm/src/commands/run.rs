//! `mlkiln run`: streams a built language model's greedy answer to a prompt.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use clap::{ArgMatches, Args, FromArgMatches, value_parser};
use mlkiln_exec::{check_interrupt, status};
use mlkiln_interpret::{Generator, Net};
use mlkiln_plan::Problem;
use mlkiln_plan::commands::{Host, OnFailure, Project, Selected, TargetCommand, count};
use mlkiln_tpu::Compiler;
use parking_lot::Mutex;
use serde_json::json;

use super::runnable;
use crate::built::Built;
use crate::eval::BuiltPieces;
use crate::options::Options;
use crate::runtime::generate_on_emulator;
use crate::text::{Tokenizer, TokenizerFiles};

pub const COMMAND: TargetCommand = TargetCommand { flags: Arguments::augment_args, run };

#[derive(Args)]
struct Arguments {
    /// What to ask a language model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Stop after so many tokens [default: when seq_length is full]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Run the bmodel through Sophgo's runtime on its chip's emulator, which is slow
    #[arg(long)]
    emulator: bool,
    /// Print the answer's text and tokens as JSON, once it is whole
    #[arg(long)]
    json: bool,
    /// The flag of other kinds, with which one would try to show a vision model a picture
    #[arg(short, long, hide = true)]
    input: Vec<PathBuf>,
}

fn run(
    host: &dyn Host,
    project: &mut dyn Project,
    selected: &[Selected],
    given: &ArgMatches,
) -> Result<()> {
    let arguments = Arguments::from_arg_matches(given)?;
    if !arguments.input.is_empty() {
        let message = "`mlkiln run` gives a language model only text, and runs no tower for a picture or a sound";
        bail!(Problem::new(message).help(
            "leave out --input, and use --prompt TEXT; for a picture or a sound, run the bmodel with \
             a demo program (docs/runtimes.md)"
        ));
    }
    let Some(text) = &arguments.prompt else {
        bail!(Problem::new("a language model needs a prompt").help("add --prompt TEXT"));
    };
    let target = selected[0].target;
    let built = runnable::plan(project, target)?;
    let tokenizer = TokenizerFiles::of(&built.checkpoint)?.open()?;
    let prompt = prompt_tokens(&tokenizer, text, arguments.raw, &built)?;
    let room = room_after(prompt.len(), &built.options)?;
    let max_tokens = arguments.max_tokens.map_or(room, |wanted| room.min(wanted as usize));
    let end_tokens = tokenizer.end_tokens()?;

    let mut answer = Answer::new(&tokenizer, &end_tokens, !arguments.json);
    let emit = &mut |token| answer.add(token);
    let generated = if arguments.emulator {
        let model = (&project.planner().file().targets()[target].settings, &*built);
        generate_on_emulator(project, model, &prompt, &end_tokens, max_tokens, emit)
    } else {
        generate(load(project, target, &built)?, &prompt, &end_tokens, max_tokens, emit)
    };
    let text = answer.finish();
    match generated.as_ref().map_err(|error| error.downcast_ref().map(io::Error::kind)) {
        // A reader such as `head` has all that it wants.
        Err(Some(io::ErrorKind::BrokenPipe)) => return Ok(()),
        _ => generated?,
    }
    let text = text?;
    if arguments.json {
        host.answer_json(&json!({"text": text, "tokens": answer.tokens}))?;
    }
    if answer.tokens.len() == room && !answer.has_ended() {
        let length = built.options.seq_length;
        mlkiln_exec::warn(format_args!(
            "the answer is cut off, because seq_length = {length} is full"
        ));
    }
    status("Generated", answer.summary());
    Ok(())
}

fn prompt_tokens(
    tokenizer: &Tokenizer,
    text: &str,
    is_raw: bool,
    built: &Built,
) -> Result<Vec<u32>> {
    ensure!(!text.is_empty(), Problem::new("the prompt is empty").help("write it after --prompt"));
    let tokens = if is_raw {
        tokenizer.encode(text, true)?
    } else {
        ensure!(
            tokenizer.has_chat_template()?,
            Problem::new(format_args!("{} has no chat template", built.checkpoint.name)).help(
                "add --raw to continue the prompt as it is, or give the model a chat_template.jinja"
            )
        );
        let template = tokenizer.chat_template(jiff::ZonedDateTime::now().datetime())?;
        tokenizer
            .encode(&template.render(&[json!({"role": "user", "content": text})], true)?, false)?
    };
    ensure!(
        !tokens.is_empty(),
        Problem::new("the prompt gives no token").help("write a longer one")
    );
    Ok(tokens)
}

/// How many tokens can follow a prompt of this `length`. Fails if the device could not read it.
fn room_after(length: usize, options: &Options) -> Result<usize> {
    let (key, bound, most) = match options.max_input_length {
        most if most < options.seq_length && !options.use_history_kv => {
            ("max_input_length", most, most)
        }
        _ => ("seq_length", options.seq_length, options.seq_length - 1),
    };
    if length as u64 > most {
        let message = format_args!(
            "the prompt is too long: it has {length} tokens, and {key} = {bound} leaves room for {most}"
        );
        bail!(Problem::new(message).help(format_args!("shorten it, or raise `{key}`")));
    }
    Ok(options.seq_length as usize - length)
}

/// Builds the target, and reads its nets back: the embedding, the blocks and lm_head.
fn load(project: &dyn Project, target: usize, built: &Built) -> Result<Vec<Net>> {
    let planner = project.planner();
    let graph = planner.graph();
    let settings = &planner.file().targets()[target].settings;
    let pieces = BuiltPieces::of(Compiler::of(planner)?, settings, built)?;
    project.reach(built.model)?;

    let pieces = pieces.add(graph)?;
    let nets = Arc::new(Mutex::new(BTreeMap::new()));
    let goals = pieces.iter().enumerate().map(|(index, piece)| {
        let nets = nets.clone();
        piece.add_goal(graph, format!("{}/{}:load", settings.name(), piece.name), move |net| {
            nets.lock().insert(index, net);
        })
    });
    project.run(&goals.collect::<Vec<_>>(), OnFailure::default())?;
    check_interrupt()?;
    let nets = std::mem::take(&mut *nets.lock());
    ensure!(nets.len() == pieces.len(), "cannot load {}", settings.name());
    Ok(nets.into_values().collect())
}

/// Passes each token of the greedy answer to `emit`, up to and with an end token.
fn generate(
    nets: Vec<Net>,
    prompt: &[u32],
    end_tokens: &[u32],
    max_tokens: usize,
    emit: &mut dyn FnMut(u32) -> Result<()>,
) -> Result<()> {
    let mut generator = Generator::new(nets);
    let mut unread = prompt.to_vec();
    for _ in 0..max_tokens {
        check_interrupt()?;
        let token = generator.next_token(&unread)?;
        emit(token)?;
        if end_tokens.contains(&token) {
            break;
        }
        unread = vec![token];
    }
    Ok(())
}

/// An answer as it grows.
struct Answer<'a> {
    tokenizer: &'a Tokenizer,
    end_tokens: &'a [u32],
    tokens: Vec<u32>,
    /// The bytes of the text that have been printed, if it is streamed.
    printed: Option<usize>,
    /// When the first and the latest token came.
    times: Option<[Instant; 2]>,
}

impl<'a> Answer<'a> {
    fn new(tokenizer: &'a Tokenizer, end_tokens: &'a [u32], is_streamed: bool) -> Self {
        Self {
            tokenizer,
            end_tokens,
            tokens: Vec::new(),
            printed: is_streamed.then_some(0),
            times: None,
        }
    }

    fn has_ended(&self) -> bool {
        self.tokens.last().is_some_and(|token| self.end_tokens.contains(token))
    }

    fn text(&self) -> Result<String> {
        self.tokenizer.decode(&self.tokens[..self.tokens.len() - usize::from(self.has_ended())])
    }

    fn add(&mut self, token: u32) -> Result<()> {
        let now = Instant::now();
        self.times.get_or_insert([now; 2])[1] = now;
        self.tokens.push(token);
        // A letter may take several tokens. Until its last one, it decodes as a replacement.
        self.print(self.text()?.trim_end_matches(char::REPLACEMENT_CHARACTER))
    }

    /// Prints the rest and ends the line, and gives the whole text.
    fn finish(&mut self) -> Result<String> {
        let text = self.text()?;
        if !self.tokens.is_empty() {
            self.print(&format!("{text}\n"))?;
        }
        Ok(text)
    }

    /// Prints what is new in `text`.
    fn print(&mut self, text: &str) -> Result<()> {
        let Some(printed) = &mut self.printed else { return Ok(()) };
        let Some(new) = text.get(*printed..) else { return Ok(()) };
        *printed = text.len();
        let mut output = io::stdout().lock();
        // A model's text must not steer the terminal.
        let is_terminal = output.is_terminal();
        let new = new.replace(|c: char| is_terminal && c.is_control() && !"\n\t".contains(c), "");
        output.write_all(new.as_bytes())?;
        Ok(output.flush()?)
    }

    fn summary(&self) -> String {
        let tokens = count(self.tokens.len(), "token");
        match self.times {
            Some([first, last]) if last > first => {
                let rate = (self.tokens.len() - 1) as f64 / (last - first).as_secs_f64();
                format!("{tokens}, {rate:.1} a second on this machine")
            }
            _ => tokens,
        }
    }
}
