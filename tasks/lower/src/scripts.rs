//! The Python programs under python/, which travel inside the binary.

use anyhow::{Result, bail};
use fs_err as fs;
use mlkiln_cache::{Digest, TreePath};
use mlkiln_exec::{Command, Job, Staged, Text, Tool, Workspace};
use mlkiln_graph::{Node, Run};
use mlkiln_toolchain::Python;

/// Where a script leaves the reason why it refused the model.
const PROBLEM: &str = "problem.txt";
const SETTINGS: &str = "settings.json";

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!(concat!("../python/", $path)))),*] };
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
        "kiln_onnx/importer.py",
        "kiln_onnx/prepare.py",
        "kiln_onnx/rules/__init__.py",
        "kiln_onnx/rules/control.py",
        "kiln_onnx/rules/elementwise.py",
        "kiln_onnx/rules/indexing.py",
        "kiln_onnx/rules/products.py",
        "kiln_onnx/rules/quantized.py",
        "kiln_onnx/rules/recurrent.py",
        "kiln_onnx/rules/reductions.py",
        "kiln_onnx/rules/resize.py",
        "kiln_onnx/rules/shapes.py",
        "kiln_onnx/rules/table.py",
        "kiln_onnx/rules/windows.py",
        "kiln_onnx/value.py",
    ],
};

pub static IMPORT_EXPORT: Script =
    Script { module: "import_export", files: files!["import_export.py"] };

pub static REFERENCE: Script = Script { module: "reference", files: files!["reference.py"] };

/// A script with what it runs in.
#[derive(Clone)]
pub struct Program {
    pub script: &'static Script,
    pub python: Python,
    /// A folder of further packages.
    pub packages: Option<Tool>,
    /// The model as Build.toml names it, for messages.
    pub model: String,
}

impl Program {
    /// Keys `node` on it.
    pub fn declare(&self, node: Node) -> Node {
        let digest = Digest::of_value("script", &self.script.files);
        self.tools().fold(node.digest("mlkiln's script", digest), Node::tool)
    }

    /// Runs it in `job`, which holds the file `model`.
    pub fn run(
        &self,
        run: &mut Run<'_>,
        mut job: Job<'_>,
        settings: &serde_json::Value,
        (model, output): (&str, &str),
    ) -> Result<Workspace> {
        for (path, text) in self.script.files {
            job.input(path, Staged::Bytes(text.as_bytes().to_vec()))?;
        }
        job.input(SETTINGS, Staged::Bytes(serde_json::to_vec(settings)?))?;
        let arguments = ["-B", "-s", "-m", self.script.module, SETTINGS, model, output, PROBLEM];
        job.commands.push(Command::new(self.python.program()).args(arguments));
        job.tools.extend(self.tools().cloned());
        job.env.extend(self.packages.iter().map(|tool| ("PYTHONPATH".to_owned(), tool.path(""))));
        for (name, value) in
            [("PYTHONHASHSEED", "0"), ("PYTHONUTF8", "1"), ("OMP_NUM_THREADS", "1")]
        {
            job.env.insert(name.to_owned(), Text::from(value));
        }
        job.optional_outputs.extend([TreePath::new(output)?, TreePath::new(PROBLEM)?]);
        let folder = run.execute(&job)?;
        if folder.path(PROBLEM).exists() {
            bail!("`{}`: {}", self.model, fs::read_to_string(folder.path(PROBLEM))?);
        }
        Ok(folder)
    }

    fn tools(&self) -> impl Iterator<Item = &Tool> {
        [&self.python.tool].into_iter().chain(&self.packages)
    }
}
