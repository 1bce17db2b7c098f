//! Running one of tpu_mlir's Python scripts as a job.
//!
//! The scripts are the toolchain's own; the Python environment gives only their dependencies. To
//! emulate a chip they replace libraries in the install, so each job makes a view of it from links.

use anyhow::{Context, Result};
use mlkiln_exec::{Command, CommandFailed, Ending, Job, Staged, Text, Tool, Workspace};
use mlkiln_graph::{Estimate, Node, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::{Python, UPSTREAM};

const LAUNCHER: &str = include_str!("launch.py");
/// Makes the view of the install that is given as `$0`.
const VIEW: &str = r#"set -e
mkdir -p view/tpu_mlir/lib tmp kernels
ln -s "$0"/lib/* view/tpu_mlir/lib/
for entry in "$0"/*; do
  case ${entry##*/} in lib | __init__.py) ;; *) ln -s "$entry" view/tpu_mlir/ ;; esac
done
: >view/tpu_mlir/__init__.py"#;

/// Exit statuses of the launcher.
const WRONG_ARGUMENT: Ending = Ending::Exited(2);
const INACCURATE: Ending = Ending::Exited(3);

/// One of tpu_mlir's scripts.
pub struct Script {
    pub file: &'static str,
    /// The key that passes arguments through to it.
    pub key: &'static str,
    /// What to say when its comparison fails.
    pub inaccurate: &'static str,
}

/// Makes the jobs of the scripts.
pub struct Scripts {
    /// The tools and variables that every script needs, without commands.
    environment: Job<'static>,
    tpu_mlir: Tool,
    python: Python,
    /// The version of tpu_mlir.
    pub version: String,
}

impl Scripts {
    /// `bare` is a job in which the programs of `tpu_mlir` run.
    pub fn new(
        planner: &Planner,
        tpu_mlir: &Tool,
        version: &str,
        bare: Job<'static>,
    ) -> Result<Self> {
        let python = mlkiln_toolchain::python(planner, &UPSTREAM)?;
        let cmake = mlkiln_toolchain::cmake(planner)?.tool.clone();
        let view = |path: &str| Text::work() + "/view" + path;
        let mut job = bare;
        job.tools.extend([python.tool.clone(), cmake.clone()]);
        job.path.extend([view("/tpu_mlir/python/tools"), cmake.path("bin")]);
        job.path.push(python.tool.path("bin"));
        let libraries = ["", "/capi", "/third_party"].map(|path| view("/tpu_mlir/lib") + path);
        let variables = [
            ("TPUC_ROOT", view("/tpu_mlir")),
            ("LD_LIBRARY_PATH", Text::search_path(libraries)),
            ("PYTHONPATH", Text::search_path(["", "/tpu_mlir/python"].map(view))),
            ("PYTHONDONTWRITEBYTECODE", "1".into()),
            ("PYTHONUNBUFFERED", "1".into()),
            ("PYTHONHASHSEED", "0".into()),
            // The comparison makes a socket here, whose path may have only 107 bytes.
            ("TMPDIR", "/proc/self/cwd/tmp".into()),
            // A new, private kernel cache that evicts nothing has none of a shared one's faults.
            ("PPL_CACHE_PATH", Text::work() + "/kernels"),
            ("CACHE_ITEMS", u32::MAX.to_string().into()),
        ];
        job.env.extend(variables.map(|(name, value)| (name.to_owned(), value)));
        job.input("launch.py", Staged::Script(LAUNCHER))?;
        let tpu_mlir = tpu_mlir.clone();
        Ok(Self { environment: job, tpu_mlir, python, version: version.to_owned() })
    }

    /// The job that runs `script` with the arguments `words`.
    pub fn job(&self, script: &Script, words: Vec<String>) -> Job<'static> {
        let commands = vec![
            Command::new("sh").args(["-c", VIEW]).arg(self.tpu_mlir.path("")),
            Command::new(self.python.program()).args(["launch.py", script.file]).args(words),
        ];
        Job { commands, ..self.environment.clone() }
    }

    /// Keys `node` on `job` and its tools. CMake only builds kernels, and does not shape a bmodel.
    pub fn declare(&self, node: Node, job: &Job<'_>) -> Node {
        node.job(job).tool(&self.tpu_mlir).tool(&self.python.tool)
    }
}

impl Script {
    /// Runs this script's `job`, and says what a failure means.
    pub fn run(&self, run: &mut Run<'_>, job: &Job<'_>) -> Result<Workspace> {
        let result = run.execute(job);
        let failed = result.as_ref().err().and_then(anyhow::Error::downcast_ref::<CommandFailed>);
        let Self { file, key, inaccurate } = self;
        match failed.map(|failed| failed.ending) {
            None => result,
            Some(INACCURATE) => result.context(*inaccurate),
            Some(WRONG_ARGUMENT) => {
                result.context(format!("{file} refused an argument; check `{key}`"))
            }
            Some(_) => result.context(format!("{file} failed")),
        }
    }
}

/// A first guess at a script that takes `seconds` for a model like ResNet-18.
pub const fn estimate(seconds: f32) -> Estimate {
    Estimate { seconds, memory: 3 << 29, disk: 1 << 29 }
}
