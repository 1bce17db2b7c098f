//! Running one of tpu_mlir's Python scripts as a job.
//!
//! The scripts are the toolchain's own; the Python environment gives only their dependencies. To
//! emulate a chip they replace libraries in the install, so each job makes a view of it from links.

use anyhow::{Context, Result};
use mlkiln_cache::Digest;
use mlkiln_exec::{Command, CommandFailed, Ending, Job, Staged, Text, Tool, Workspace};
use mlkiln_graph::{Node, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::{Python, UPSTREAM};

const LAUNCHER: &str = include_str!("launch.py");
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

/// One of the scripts.
pub struct Script {
    pub file: &'static str,
    /// The key that passes arguments through to it.
    pub key: &'static str,
    /// What to say when its comparison fails.
    pub inaccurate: &'static str,
}

/// The tools that the scripts need.
pub struct Scripts {
    tpu_mlir: Tool,
    cmake: Tool,
    python: Python,
    pub version: String,
}

impl Scripts {
    pub fn find(planner: &Planner) -> Result<Self> {
        let toolchain = mlkiln_toolchain::tpu_mlir(planner)?;
        Ok(Self {
            tpu_mlir: toolchain.tool.clone(),
            cmake: mlkiln_toolchain::cmake(planner)?.tool.clone(),
            python: mlkiln_toolchain::python(planner, &UPSTREAM)?,
            version: toolchain.version.clone(),
        })
    }

    /// A node that is keyed on them. CMake only builds kernels, and does not shape a bmodel.
    pub fn node(&self, id: String, kind: &'static str) -> Node {
        let launcher = Digest::of_value("launcher", &(LAUNCHER, VIEW));
        let node = Node::new(id, kind, crate::logic::ALL).digest("the launcher", launcher);
        node.tool(&self.tpu_mlir).tool(&self.python.tool)
    }

    /// A job without commands.
    pub fn job<'a>(&self) -> Result<Job<'a>> {
        let view = |path: &str| Text::work() + "/view" + path;
        let mut job = mlkiln_tpu::toolchain_job(&self.tpu_mlir);
        job.tools.extend([self.python.tool.clone(), self.cmake.clone()]);
        job.path.extend([view("/tpu_mlir/python/tools"), self.cmake.path("bin")]);
        job.path.push(self.python.tool.path("bin"));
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
        job.input("launch.py", Staged::Bytes(LAUNCHER.into()))?;
        Ok(job)
    }

    /// Runs `script` in `job`.
    pub fn run(
        &self,
        run: &mut Run,
        mut job: Job,
        script: &Script,
        words: Vec<String>,
    ) -> Result<Workspace> {
        job.commands = vec![
            Command::new("sh").args(["-c", VIEW]).arg(self.tpu_mlir.path("")),
            Command::new(self.python.program()).args(["launch.py", script.file]).args(words),
        ];
        let result = run.execute(&job);
        let failed = result.as_ref().err().and_then(anyhow::Error::downcast_ref::<CommandFailed>);
        let Script { file, key, inaccurate } = script;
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
