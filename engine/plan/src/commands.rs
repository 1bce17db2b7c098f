//! A kind's part of the commands that not every kind has.
//!
//! A kind brings its own flags and does the work. The command line adds the flags that all kinds
//! share, such as `--jobs`. It lies above the kinds, so it lends them what they need as a [`Host`]
//! and a [`Project`].

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::{ArgMatches, Command};
use mlkiln_cache::Record;
use mlkiln_graph::{NodeRef, Outcome, Visit};
use serde::Serialize;

use crate::figures::Measured;
use crate::planner::Planner;
use crate::problem::Problem;

/// What a kind can do besides being built.
#[derive(Debug)]
pub struct Commands {
    /// `mlkiln run`, which is given one whole target.
    pub run: Option<TargetCommand>,
    /// `mlkiln verify`.
    pub verify: Option<TargetCommand>,
    /// `mlkiln eval`.
    pub eval: Option<MeasureCommand>,
    /// `mlkiln estimate`.
    pub estimate: Option<MeasureCommand>,
    /// `mlkiln inspect`.
    pub inspect: Option<ModelCommand>,
    /// `mlkiln init`.
    pub init: Option<ModelCommand>,
    /// `mlkiln convert`.
    pub convert: Option<ModelCommand>,
    /// `mlkiln init` and `mlkiln inspect` for the files of one format.
    pub model_file: Option<FileCommands>,
}

impl Commands {
    /// For a kind that can only be built.
    pub const NONE: Self = Self {
        run: None,
        verify: None,
        eval: None,
        estimate: None,
        inspect: None,
        init: None,
        convert: None,
        model_file: None,
    };
}

/// A kind's part of a command that works on the targets of a Build.toml.
///
/// Any number of kinds may have a part in one command. It takes the flags of them all, and refuses
/// a flag that no chosen target's kind has. Kinds that share a flag must declare it alike.
#[derive(Debug)]
pub struct TargetCommand<Answer = ()> {
    /// Declares the kind's flags.
    pub flags: fn(Command) -> Command,
    /// Does the work for the selected targets of this kind.
    pub run: RunOnTargets<Answer>,
}

/// The type of [`TargetCommand::run`].
pub type RunOnTargets<Answer> =
    fn(&dyn Host, &mut dyn Project, &[Selected], &ArgMatches) -> Result<Answer>;

/// A kind's part of `eval` or `estimate`. It prints nothing: the command line shows the figures of
/// all kinds in one table. A target that it leaves out has failed, and has been told of.
///
/// `eval` also asks for an `estimate`, with no flags.
pub type MeasureCommand = TargetCommand<Vec<Measured>>;

/// A command that works on a model which its command line names, and reads no Build.toml. Only one
/// kind may have each such command.
#[derive(Debug)]
pub struct ModelCommand {
    /// Declares the command's arguments.
    pub flags: fn(Command) -> Command,
    /// Does the work.
    pub run: fn(&dyn Host, &ArgMatches) -> Result<()>,
}

/// A kind's part of `init` and `inspect`, which takes over for a model whose name ends in its way.
#[derive(Debug)]
pub struct FileCommands {
    /// How the name ends, in small letters, such as `.onnx`.
    pub ending: &'static str,
    /// Gives the text of a Build.toml for the model. The last argument has a line of TOML for each
    /// key that was given as a flag.
    pub init: fn(&dyn Host, &str, &str) -> Result<String>,
    /// Shows the model; as JSON if the last argument is true.
    pub inspect: fn(&dyn Host, &str, bool) -> Result<()>,
}

/// A target that a command line names.
#[derive(Clone, Debug)]
pub struct Selected {
    /// The target's index in [`BuildFile::targets`](crate::BuildFile::targets).
    pub target: usize,
    /// The name or pattern after the slash in `TARGET/PIECES`. None stands for the whole target.
    pub pieces: Option<String>,
}

/// What the command line does for a kind.
pub trait Host {
    /// The absolute folder that the paths of a [`ModelCommand`] start from.
    fn folder(&self) -> Result<PathBuf>;

    /// Opens a project in [`folder`](Self::folder) as if `text` were its Build.toml. Its pins are
    /// kept in memory, so it writes no Build.lock.
    fn open(&self, text: &str) -> Result<Box<dyn Project + '_>>;

    /// Opens the project whose Build.toml the command line points to.
    fn open_build_file(&self) -> Result<Box<dyn Project + '_>>;

    /// Prints a line of the command's answer on standard output.
    fn answer(&self, line: &dyn Display);

    /// Prints a command's last status line, with the time that the command has taken.
    fn finished(&self, verb: &str, subject: &str);

    /// An error with its causes, in the words that the command line would show.
    fn describe(&self, error: &anyhow::Error) -> String;
}

impl dyn Host + '_ {
    /// Prints the command's answer as JSON.
    pub fn answer_json(&self, value: &impl Serialize) -> Result<()> {
        self.answer(&serde_json::to_string_pretty(value)?);
        Ok(())
    }
}

/// An open project, which builds with the command line's options, remotes and progress display.
pub trait Project {
    /// The project's targets, graph and cache.
    fn planner(&self) -> &Planner;

    /// Plans the target at this index, and saves the pins that it needs.
    fn plan(&mut self, target: usize) -> Result<()>;

    /// Builds targets and delivers them to `out/`, as `mlkiln build` does.
    fn build(&mut self, targets: &[String]) -> Result<Vec<Visit>>;

    /// Runs the graph up to `goals`. A node that fails is shown, and is no error here.
    fn run(&self, goals: &[NodeRef], on_failure: OnFailure) -> Result<Outcome>;

    /// Runs the graph up to `goal`, and gives its result. A node that fails is an error.
    fn reach(&self, goal: NodeRef) -> Result<Arc<Record>>;

    /// Ends a build whose outputs the kind has delivered itself: notes it for `--report`, keeps
    /// the cache within its budget, and prints the summary. Fails unless the target is complete.
    fn conclude(&self, delivery: Delivery) -> Result<()>;
}

/// What to do when a node fails, in addition to what the command line asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct OnFailure {
    /// Go on with all that does not depend on the failed node.
    pub keep_going: bool,
    /// Keep the folder of the failed command.
    pub keep_folder: bool,
}

/// The outputs that a kind has written for a target, outside `out/`.
#[derive(Debug)]
pub struct Delivery {
    /// The target's index.
    pub target: usize,
    /// Whether every goal was reached.
    pub is_complete: bool,
    /// The paths that were written, the main output first.
    pub outputs: Vec<String>,
    /// What became of each node.
    pub visits: Vec<Visit>,
}

/// A number with its noun: `1 net`, `2 nets`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Refuses a file that `--output` names twice, since the second output would replace the first.
pub fn ensure_distinct(outputs: &[PathBuf]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for path in outputs {
        if !seen.insert(std::path::absolute(path)?) {
            let problem = Problem::new(format_args!("{} is named twice", path.display()));
            return Err(problem.help("give each --output a file of its own").into());
        }
    }
    Ok(())
}
