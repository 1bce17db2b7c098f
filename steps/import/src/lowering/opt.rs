//! Runs `torch-mlir-opt`.
//!
//! Which passes a node runs can depend on what the tool said a moment before. So the passes reach
//! the tool in an input file, which the node makes from what it is keyed on, and the jobs are fixed.

use std::sync::Arc;

use anyhow::{Error, Result, bail};
use fs_err as fs;
use mlkiln_cache::Content;
use mlkiln_exec::{Command, CommandFailed, Ending, Job, Staged, Tool, Workspace};
use mlkiln_graph::{Node, NodeRef, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::TORCH_MLIR;

use super::census::{Census, MLIR_FILE, PRINT_FLAGS};

/// A stage's output.
pub const BYTECODE: &str = "module.mlirbc";
/// A second output of a stage whose IR the tool writes but cannot read, because it loads dialects
/// such as `shape` only for the passes that make their ops. [`BYTECODE`] is then an earlier module,
/// and this holds the passes that lead from there to the stage.
const REPLAY: &str = "replay";
/// The output of a node that prints a module.
pub const TEXT: &str = "module.mlir";
/// The module's ops, printed for a [`Census`].
const OPS: &str = "ops.mlir";
/// The response file that holds the flag `--pass-pipeline`.
const PASSES: &str = "passes.txt";

/// The project's `torch-mlir-opt`.
pub struct TorchMlirOpt {
    pub(super) tool: Tool,
    /// The version of torch-mlir.
    pub version: String,
    write_bytecode: Job<'static>,
    write_text: Job<'static>,
    write_ops: Job<'static>,
}

impl TorchMlirOpt {
    /// The one that the project pins. It is installed only when a job runs.
    pub fn find(planner: &Planner) -> Result<Arc<Self>> {
        planner.shared("", || {
            let installed = mlkiln_toolchain::wheel(planner, &TORCH_MLIR)?;
            let job = |output: &str, flags: &[&[&str]]| {
                let command = Command::new(installed.tool.path(TORCH_MLIR.programs[0]))
                    .args([MLIR_FILE, "-o", output, "--mlir-disable-threading"])
                    .args(flags.concat())
                    .arg(format!("@{PASSES}"));
                let tools = vec![installed.tool.clone()];
                let mut job = Job { commands: vec![command], tools, ..Job::default() };
                job.output(output)?;
                anyhow::Ok(job)
            };
            // These two flags keep IR out of the tool's messages.
            let no_ops = &["--mlir-print-op-on-diagnostic=false"];
            let no_weights = &["--mlir-elide-elementsattrs-if-larger=8"];
            Ok(Self {
                write_bytecode: job(BYTECODE, &[&["--emit-bytecode"], no_ops, no_weights])?,
                write_text: job(TEXT, &[])?,
                write_ops: job(OPS, &[no_ops, PRINT_FLAGS])?,
                tool: installed.tool.clone(),
                version: installed.version.clone(),
            })
        })
    }

    /// Keys `node` on the tool, and lets it run the tool.
    pub(super) fn declare(&self, node: Node) -> Node {
        node.tool(&self.tool).job(&self.write_bytecode).job(&self.write_text).job(&self.write_ops)
    }

    /// Runs the passes `pipeline` on `module`, and gives the folder that holds [`BYTECODE`].
    pub(super) fn transform(
        &self,
        run: &mut Run<'_>,
        module: Staged<'_>,
        pipeline: &str,
    ) -> Result<Workspace> {
        execute(run, &self.write_bytecode, module, pipeline)
    }

    /// Runs the passes `pipeline` on the module of the stage `before`, and gives the folder that
    /// holds [`BYTECODE`].
    pub(super) fn continue_from(
        &self,
        run: &mut Run<'_>,
        before: NodeRef,
        pipeline: &str,
    ) -> Result<Workspace> {
        let (module, replay) = module_of(run, before)?;
        self.transform(run, Staged::Stored(module), &joined(&replay, pipeline))
    }

    /// Makes the node's result the module of the stage `before`, after the passes `pipeline`.
    pub(super) fn advance(&self, run: &mut Run<'_>, before: NodeRef, pipeline: &str) -> Result<()> {
        let folder = self.continue_from(run, before, pipeline)?;
        let written = Staged::Generated(Arc::new(|file| {
            Ok(std::io::copy(&mut fs::File::open(folder.path(BYTECODE))?, file).map(drop)?)
        }));
        match self.transform(run, written, "") {
            Ok(_) => run.keep(&folder, BYTECODE),
            Err(error) if was_rejected(&error) => {
                run.log("mlkiln: the tool cannot read this IR, so later stages make it again\n")?;
                let (module, replay) = module_of(run, before)?;
                run.output(BYTECODE, module)?;
                run.output_bytes(REPLAY, joined(&replay, pipeline))
            }
            Err(error) => Err(error),
        }
    }

    /// Makes the node's output [`TEXT`] the module of the node `stage`.
    pub(super) fn print(&self, run: &mut Run<'_>, stage: NodeRef) -> Result<()> {
        let (module, replay) = module_of(run, stage)?;
        let folder = execute(run, &self.write_text, Staged::Stored(module), &replay)?;
        run.keep(&folder, TEXT)
    }

    /// The ops of the module of the node `stage`.
    pub(super) fn census_of(&self, run: &mut Run<'_>, stage: NodeRef) -> Result<Census> {
        let (module, replay) = module_of(run, stage)?;
        self.count(run, module, &replay)
    }

    /// Makes the [`BYTECODE`] in `folder` the node's output, and gives its ops.
    pub(super) fn keep_and_count(&self, run: &mut Run<'_>, folder: &Workspace) -> Result<Census> {
        let module = run.store().put_file(&folder.path(BYTECODE))?;
        run.output(BYTECODE, module.clone())?;
        self.count(run, module, "")
    }

    /// The pipeline for a user's `passes`, with those that run on functions nested there.
    pub(super) fn pipeline(&self, run: &mut Run<'_>, passes: &[String]) -> Result<String> {
        let mut nested = Vec::new();
        for pass in passes {
            // Only the tool knows its passes, and it tells by what it accepts for an empty module.
            let before = run.read_log()?.len();
            let tried = self.transform(run, Staged::Bytes(b"module {}".to_vec()), pass);
            let log = run.read_log()?;
            let said = log.get(before..).unwrap_or(&log);
            match tried {
                Err(error) if !was_rejected(&error) => return Err(error),
                Err(_) if said.contains("does not refer to a registered pass") => {
                    bail!("torch-mlir {} has no pass `{pass}`; check `passes`", self.version)
                }
                Err(_) if said.contains("restricted to") || said.contains("unable to schedule") => {
                    nested.push(format!("func.func({pass})"));
                }
                _ => nested.push(pass.clone()),
            }
        }
        Ok(nested.join(","))
    }

    fn count(&self, run: &mut Run<'_>, module: Content, pipeline: &str) -> Result<Census> {
        let folder = execute(run, &self.write_ops, Staged::Stored(module), pipeline)?;
        Ok(Census::read(&String::from_utf8_lossy(&fs::read(folder.path(OPS))?)))
    }
}

/// Runs `job` on `module`, which may be text or bytecode, with the passes `pipeline`.
fn execute<'a>(
    run: &mut Run<'_>,
    job: &Job<'a>,
    module: Staged<'a>,
    pipeline: &str,
) -> Result<Workspace> {
    // Between the double quotes of LLVM's response files, a backslash escapes any character.
    let escaped = pipeline.replace('\\', "\\\\").replace('"', "\\\"");
    let flag = format!("\"--pass-pipeline=builtin.module({escaped})\"");
    let mut job = job.clone();
    job.input(MLIR_FILE, module)?.input(PASSES, Staged::Bytes(flag.into()))?;
    run.execute(&job)
}

/// The outputs [`BYTECODE`] and [`REPLAY`] of the node `stage`.
fn module_of(run: &Run<'_>, stage: NodeRef) -> Result<(Content, String)> {
    let replay = run.record(stage)?.outputs.contains_key(REPLAY).then(|| run.read(stage, REPLAY));
    let replay = String::from_utf8(replay.transpose()?.unwrap_or_default())?;
    Ok((run.content(stage, BYTECODE)?.clone(), replay))
}

fn joined(first: &str, second: &str) -> String {
    [first, second].join(",").trim_matches(',').to_owned()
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
