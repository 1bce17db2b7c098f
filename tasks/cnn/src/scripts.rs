//! Running one of tpu_mlir's Python scripts as a job.
//!
//! The scripts are the toolchain's own; the Python environment gives only their dependencies. To
//! emulate a chip they replace libraries in the install, so each job makes a view of it from links.

use anyhow::{Context, Result};
use mlkiln_exec::{Command, CommandFailed, Ending, Job, Staged, Text, Tool, Workspace};
use mlkiln_graph::{Estimate, Node, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::{Python, UPSTREAM};

const LAUNCHER: &str = include_str!("python/launch.py");
const PACKAGE: &str = include_str!("python/kiln_cnn/__init__.py");
/// Makes the view of the install that is given as `$0`.
const VIEW: &str = r#"set -e
mkdir -p view/tpu_mlir/lib tmp kernels
ln -s "$0"/lib/* view/tpu_mlir/lib/
for entry in "$0"/*; do
  case ${entry##*/} in lib | __init__.py) ;; *) ln -s "$entry" view/tpu_mlir/ ;; esac
done
: >view/tpu_mlir/__init__.py"#;
/// The emulator and the interpreter print pages, which would bury the message about a model.
const QUIET_UNLESS_IT_FAILS: &str =
    r#""$@" >printed 2>&1 || { status=$?; tail -c 99999 printed; exit $status; }"#;

/// Exit statuses of the launcher.
const WRONG_ARGUMENT: Ending = Ending::Exited(2);
const INACCURATE: Ending = Ending::Exited(3);

/// The paths and texts of these modules of the Python package `kiln_cnn`.
macro_rules! modules {
    ($($name:literal),*) => {
        &[$((
            concat!("kiln_cnn/", $name, ".py"),
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/python/kiln_cnn/", $name, ".py")),
        )),*]
    };
}
pub(crate) use modules;

/// One of tpu_mlir's scripts, or one of ours.
pub struct Script {
    /// What messages call it.
    pub file: &'static str,
    /// The [`modules`] that it consists of, the main one first. None if tpu_mlir's runs as it is.
    pub modules: &'static [(&'static str, &'static str)],
    /// The key that passes arguments through to it.
    pub key: &'static str,
    /// What to say when tpu_mlir's comparison fails.
    pub inaccurate: &'static str,
    /// Whether what it prints reaches the log only if it crashes.
    pub is_quiet: bool,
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
            ("PYTHONUTF8", "1".into()),
            ("PYTHONHASHSEED", "0".into()),
            // The comparison makes a socket here, whose path may have only 107 bytes.
            ("TMPDIR", "/proc/self/cwd/tmp".into()),
            // A new, private kernel cache that evicts nothing has none of a shared one's faults.
            ("PPL_CACHE_PATH", Text::work() + "/kernels"),
            ("CACHE_ITEMS", u32::MAX.to_string().into()),
        ];
        job.env.extend(variables.map(|(name, value)| (name.to_owned(), value)));
        job.input("launch.py", Staged::Script(LAUNCHER))?;
        job.input("kiln_cnn/__init__.py", Staged::Script(PACKAGE))?;
        let tpu_mlir = tpu_mlir.clone();
        Ok(Self { environment: job, tpu_mlir, python, version: version.to_owned() })
    }

    /// The job that runs `script` with the arguments `words`. A script of ours takes its settings
    /// and gives its answer as [`mlkiln_samples::script`] has it.
    pub fn job(&self, script: &Script, words: Vec<String>) -> Result<Job<'static>> {
        let mut job = self.environment.clone();
        let mut main = script.file.to_owned();
        if let Some((path, _)) = script.modules.first() {
            main = path.trim_end_matches(".py").replace('/', ".");
            mlkiln_samples::script::prepare(&mut job)?;
        }
        for (path, text) in script.modules {
            job.input(path, Staged::Script(text))?;
        }
        let start = match script.is_quiet {
            true => Command::new("sh").args(["-c", QUIET_UNLESS_IT_FAILS, "sh"]),
            false => Command::default(),
        };
        job.commands = vec![
            Command::new("sh").args(["-c", VIEW]).arg(self.tpu_mlir.path("")),
            start.arg(self.python.program()).arg("launch.py").arg(main).args(words),
        ];
        Ok(job)
    }

    /// Keys `node` on `job` and its tools. CMake only builds kernels, and does not shape a bmodel.
    pub fn declare(&self, node: Node, job: &Job<'_>) -> Node {
        node.job(job).tool(&self.tpu_mlir).tool(&self.python.tool)
    }
}

impl Script {
    /// A script of ours that runs a model. Messages call it `work`.
    pub const fn measuring(work: &'static str, modules: &'static [(&str, &str)]) -> Self {
        Self {
            file: work,
            modules,
            key: "deploy_args",
            inaccurate: "it is inaccurate",
            is_quiet: true,
        }
    }

    /// Runs this script's `job`, and says what a failure means.
    pub fn run(&self, run: &mut Run<'_>, job: &Job<'_>) -> Result<Workspace> {
        let result = run.execute(job);
        let failed = result.as_ref().err().and_then(anyhow::Error::downcast_ref::<CommandFailed>);
        let Self { file, key, inaccurate, .. } = self;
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
