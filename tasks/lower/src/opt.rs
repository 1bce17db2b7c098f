//! Runs `torch-mlir-opt`.

use anyhow::{Error, Result};
use fs_err as fs;
use mlkiln_cache::Content;
use mlkiln_exec::{Command, CommandFailed, Ending, Job, Staged, Tool, Workspace};
use mlkiln_graph::{NodeRef, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::TORCH_MLIR;

use crate::census::{Census, PRINT_FLAGS};

/// A stage's output.
pub const BYTECODE: &str = "module.mlirbc";
/// A second output of a stage whose IR the tool writes but cannot read, because it loads dialects
/// such as `shape` only for the passes that make their ops. [`BYTECODE`] is then an earlier module,
/// and this holds the passes that lead from there to the stage.
const REPLAY: &str = "replay";
/// A printing node's output.
pub const TEXT: &str = "module.mlir";
const INPUT: &str = "input.mlirbc";
const OPS: &str = "ops.mlir";

/// The project's torch-mlir.
#[derive(Clone)]
pub struct Opt {
    pub tool: Tool,
    pub version: String,
}

impl Opt {
    pub fn find(planner: &Planner) -> Result<Self> {
        let installed = mlkiln_toolchain::wheel(planner, &TORCH_MLIR)?;
        Ok(Self { tool: installed.tool, version: installed.version })
    }

    /// Reads `input`, and writes `output`: as bytecode, if that is [`BYTECODE`].
    pub fn command(&self, input: &str, output: &str) -> Command {
        Command::new(self.tool.path(TORCH_MLIR.programs[0]))
            .args([input, "-o", output, "--mlir-disable-threading"])
            .args((output == BYTECODE).then_some("--emit-bytecode"))
            // These keep IR out of its messages.
            .args((output != TEXT).then_some("--mlir-print-op-on-diagnostic=false"))
            .args((output == BYTECODE).then_some("--mlir-elide-elementsattrs-if-larger=8"))
    }

    /// Runs the tool with `flags` on `input`, which it knows as `name`.
    pub fn run(
        &self,
        run: &mut Run<'_>,
        (name, input): (&str, Staged<'_>),
        flags: &[&str],
        output: &str,
    ) -> Result<Workspace> {
        let commands = vec![self.command(name, output).args(flags.iter().copied())];
        let mut job = Job { commands, tools: vec![self.tool.clone()], ..Job::default() };
        job.input(name, input)?.output(output)?;
        run.execute(&job)
    }

    /// Runs the passes `pipeline` on a module, and gives the folder that holds [`BYTECODE`].
    pub fn transform(
        &self,
        run: &mut Run<'_>,
        input: Staged<'_>,
        pipeline: &str,
    ) -> Result<Workspace> {
        self.run(run, (INPUT, input), &[&passes_flag(pipeline)], BYTECODE)
    }

    /// The same for the module of the stage `before`.
    pub fn continue_from(
        &self,
        run: &mut Run<'_>,
        before: NodeRef,
        pipeline: &str,
    ) -> Result<Workspace> {
        let (module, replay) = stage(run, before)?;
        self.transform(run, Staged::Stored(module), &joined(&replay, pipeline))
    }

    /// Makes the node's result the module of the stage `before`, after the passes `pipeline`.
    pub fn advance(&self, run: &mut Run<'_>, before: NodeRef, pipeline: &str) -> Result<()> {
        let folder = self.continue_from(run, before, pipeline)?;
        let written = Staged::Generated(std::sync::Arc::new(|file| {
            Ok(std::io::copy(&mut fs::File::open(folder.path(BYTECODE))?, file).map(drop)?)
        }));
        match self.transform(run, written, "") {
            Ok(_) => run.keep(&folder, BYTECODE),
            Err(error) if was_rejected(&error) => {
                run.log("mlkiln: the tool cannot read this IR, so later stages make it again\n")?;
                let (module, replay) = stage(run, before)?;
                run.output(BYTECODE, module)?;
                run.output_bytes(REPLAY, joined(&replay, pipeline))
            }
            Err(error) => Err(error),
        }
    }

    /// Prints the module of the stage `node` to the file `output`.
    pub fn print(
        &self,
        run: &mut Run<'_>,
        node: NodeRef,
        flags: &[&str],
        output: &str,
    ) -> Result<Workspace> {
        let (module, replay) = stage(run, node)?;
        let passes = passes_flag(&replay);
        self.run(run, (INPUT, Staged::Stored(module)), &[flags, &[&passes]].concat(), output)
    }

    /// The ops of the module of the stage `node`.
    pub fn census_of(&self, run: &mut Run<'_>, node: NodeRef) -> Result<Census> {
        read_census(&self.print(run, node, PRINT_FLAGS, OPS)?)
    }

    /// Makes the [`BYTECODE`] in `folder` the node's output, and gives its ops.
    pub fn keep_and_count(&self, run: &mut Run<'_>, folder: &Workspace) -> Result<Census> {
        let content = run.store().put_file(&folder.path(BYTECODE))?;
        run.output(BYTECODE, content.clone())?;
        read_census(&self.run(run, (INPUT, Staged::Stored(content)), PRINT_FLAGS, OPS)?)
    }
}

/// A stage's [`BYTECODE`] and [`REPLAY`].
fn stage(run: &Run<'_>, node: NodeRef) -> Result<(Content, String)> {
    let replay = run.record(node)?.outputs.contains_key(REPLAY).then(|| run.read(node, REPLAY));
    let replay = String::from_utf8(replay.transpose()?.unwrap_or_default())?;
    Ok((run.content(node, BYTECODE)?.clone(), replay))
}

fn joined(first: &str, second: &str) -> String {
    [first, second].join(",").trim_matches(',').to_owned()
}

fn passes_flag(pipeline: &str) -> String {
    format!("--pass-pipeline=builtin.module({pipeline})")
}

fn read_census(folder: &Workspace) -> Result<Census> {
    Ok(Census::read(&String::from_utf8_lossy(&fs::read(folder.path(OPS))?)))
}

/// Whether the tool ran and turned the IR down, as opposed to crashing or not starting.
pub fn was_rejected(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(CommandFailed { ending: Ending::Exited(1), .. }))
}

/// The place and the words of the first error in the node's log.
pub fn first_error(run: &Run<'_>) -> Result<Option<(String, String)>> {
    let log = run.read_log()?;
    Ok(log.lines().find_map(|line| {
        let (place, words) = line.split_once(": error: ")?;
        // A place that is a name comes after the colon.
        let named = words.strip_prefix("loc(\"").and_then(|rest| rest.split_once("\"): "));
        let (place, words) = named.unwrap_or((place, words));
        Some((place.to_owned(), words.to_owned()))
    }))
}
