//! Runs `torch-mlir-opt`.

use anyhow::{Error, Result};
use fs_err as fs;
use mlkiln_exec::{Command, CommandFailed, Ending, Job, Staged, Tool, Workspace};
use mlkiln_graph::{Input, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::TORCH_MLIR;

use crate::census::{Census, PRINT_FLAGS};

/// A stage's output.
pub const BYTECODE: &str = "module.mlirbc";
/// A printing node's output.
pub const TEXT: &str = "module.mlir";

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
        let flag = format!("--pass-pipeline=builtin.module({pipeline})");
        self.run(run, ("input.mlirbc", input), &[&flag], BYTECODE)
    }

    /// The ops of a module.
    pub fn census(&self, run: &mut Run<'_>, input: Staged<'_>) -> Result<Census> {
        let folder = self.run(run, ("input.mlirbc", input), PRINT_FLAGS, "ops.mlir")?;
        Ok(Census::read(&String::from_utf8_lossy(&fs::read(folder.path("ops.mlir"))?)))
    }

    /// The ops of the module that an earlier node made.
    pub fn census_of(&self, run: &mut Run<'_>, input: &Input) -> Result<Census> {
        let staged = run.stage(input)?;
        self.census(run, staged)
    }

    /// Makes the [`BYTECODE`] in `folder` the node's output, and gives its ops.
    pub fn keep_and_count(&self, run: &mut Run<'_>, folder: &Workspace) -> Result<Census> {
        let content = run.store().put_file(&folder.path(BYTECODE))?;
        run.output(BYTECODE, content.clone())?;
        self.census(run, Staged::Stored(content))
    }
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
