//! The Python programs under python/, which travel inside the binary.

use anyhow::{Result, bail};
use fs_err as fs;
use mlkiln_cache::TreePath;
use mlkiln_exec::{Command, Job, Staged, Text, Tool, Workspace};
use mlkiln_graph::{Node, Run};
use mlkiln_plan::Planner;
use mlkiln_toolchain::{Python, TORCH_PYTHON, UPSTREAM};

/// Where a script leaves the reason why it refused the model.
const PROBLEM: &str = "problem.txt";
const SETTINGS: &str = "settings.json";

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("python/", $path)))),*] };
}

/// A module that is run as `python -m MODULE SETTINGS MODEL OUTPUT PROBLEM`, with its files.
pub struct Script {
    module: &'static str,
    files: &'static [(&'static str, &'static str)],
}

pub static IMPORT_ONNX: Script = Script {
    module: "kiln_onnx.importer",
    files: files![
        "kiln_onnx/__init__.py",
        "kiln_onnx/fold.py",
        "kiln_onnx/graph.py",
        "kiln_onnx/implied.py",
        "kiln_onnx/importer.py",
        "kiln_onnx/prepare.py",
        "kiln_onnx/rules/__init__.py",
        "kiln_onnx/rules/control.py",
        "kiln_onnx/rules/elementwise.py",
        "kiln_onnx/rules/features.py",
        "kiln_onnx/rules/for_c.py",
        "kiln_onnx/rules/indexing.py",
        "kiln_onnx/rules/onnxruntime_ops.py",
        "kiln_onnx/rules/optimisers.py",
        "kiln_onnx/rules/packing.py",
        "kiln_onnx/rules/products.py",
        "kiln_onnx/rules/quantized.py",
        "kiln_onnx/rules/recurrent.py",
        "kiln_onnx/rules/reductions.py",
        "kiln_onnx/rules/resize.py",
        "kiln_onnx/rules/sampling.py",
        "kiln_onnx/rules/shapes.py",
        "kiln_onnx/rules/signal.py",
        "kiln_onnx/rules/sorting.py",
        "kiln_onnx/rules/table.py",
        "kiln_onnx/rules/trees.py",
        "kiln_onnx/rules/windows.py",
        "kiln_onnx/value.py",
        "onnx_meaning.py",
    ],
};

pub static CUT_ONNX: Script =
    Script { module: "cut_onnx", files: files!["cut_onnx.py", "onnx_meaning.py"] };

pub static IMPORT_EXPORT: Script = Script {
    module: "import_export",
    files: files!["corrections.py", "import_export.py", "load_export.py", "upsampling.py"],
};

/// The paths and texts of the Python package `kiln_reference`, which runs ONNX models.
pub const REFERENCE_PACKAGE: &[(&str, &str)] = files![
    "kiln_reference/__init__.py",
    "kiln_reference/of_onnx.py",
    "kiln_reference/runtime.py",
    "kiln_reference/seeded.py",
    "kiln_reference/values.py",
    "onnx_meaning.py",
];

pub static ONNX_REFERENCE: Script =
    Script { module: "kiln_reference.of_onnx", files: REFERENCE_PACKAGE };

pub static EXPORT_REFERENCE: Script = Script {
    module: "kiln_reference.of_export",
    files: files![
        "kiln_reference/__init__.py",
        "kiln_reference/of_export.py",
        "kiln_reference/values.py",
        "load_export.py",
    ],
};

/// The name of a `torch.export` program in a job.
pub const EXPORT_FILE: &str = "model.pt2";

/// The environment that reads `torch.export` programs.
pub fn torch_python(planner: &Planner) -> Result<Python> {
    // tpu_mlir's environment has torch, and most who have it want no second copy.
    let environment = if TORCH_PYTHON.is_chosen(planner) { &TORCH_PYTHON } else { &UPSTREAM };
    mlkiln_toolchain::python(planner, environment)
}

/// A script as a job that lacks only the model and the settings.
#[derive(Clone)]
pub struct ScriptJob(Job<'static>);

impl Script {
    /// The job that runs it in `python`, with the further `packages`. It reads the file `model`,
    /// and writes the file or folder `output`.
    pub fn job(
        &self,
        python: &Python,
        packages: Option<Tool>,
        model: &str,
        output: &str,
    ) -> Result<ScriptJob> {
        let mut job = Job::default();
        for (path, text) in self.files {
            job.input(path, Staged::Script(text))?;
        }
        let arguments = ["-B", "-s", "-m", self.module, SETTINGS, model, output, PROBLEM];
        job.commands.push(Command::new(python.program()).args(arguments));
        job.env.extend(packages.iter().map(|tool| ("PYTHONPATH".to_owned(), tool.path(""))));
        for (name, value) in
            [("PYTHONHASHSEED", "0"), ("PYTHONUTF8", "1"), ("OMP_NUM_THREADS", "1")]
        {
            job.env.insert(name.to_owned(), Text::from(value));
        }
        job.tools.push(python.tool.clone());
        job.tools.extend(packages);
        job.optional_outputs.extend([TreePath::new(output)?, TreePath::new(PROBLEM)?]);
        Ok(ScriptJob(job))
    }
}

impl ScriptJob {
    /// Keys `node` on the job and its tools.
    pub fn declare(&self, node: Node) -> Node {
        self.0.tools.iter().fold(node.job(&self.0), Node::tool)
    }

    /// The job with `settings`, for the caller to add the model to.
    pub fn with_settings(&self, settings: &serde_json::Value) -> Result<Job<'static>> {
        let mut job = self.0.clone();
        job.input(SETTINGS, Staged::Bytes(serde_json::to_vec(settings)?))?;
        Ok(job)
    }
}

/// Runs a script's job, and fails if the script refused the model, which Build.toml calls `written`.
pub fn run_script(run: &mut Run<'_>, job: &Job<'_>, written: &str) -> Result<Workspace> {
    let folder = run.execute(job)?;
    if folder.path(PROBLEM).exists() {
        bail!("`{written}`: {}", fs::read_to_string(folder.path(PROBLEM))?);
    }
    Ok(folder)
}
