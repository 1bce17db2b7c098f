//! The programs of tpu_mlir, which a task can name without having them on PATH.

use anyhow::Result;
use mlkiln_exec::{Job, Staged, Text, Tool};
use mlkiln_plan::Planner;
use mlkiln_toolchain::{TPU_MLIR_ENV, UPSTREAM};

/// The programs in the toolchain's `bin`.
const NATIVE: &[&str] = &["model_tool", "tpuc-opt", "tpuc-tool", "cvimodel_debug"];
/// Its Python scripts that convert, run and compare CNNs.
const SCRIPTS: &[&str] = &[
    "model_transform.py",
    "run_calibration.py",
    "model_deploy.py",
    "model_runner.py",
    "npz_tool.py",
];

/// Where the launchers lie in a task's folder.
const FOLDER: &str = ".mlkiln-tools";
/// Starts the program that it is named after. The toolchain's libraries would break the task's
/// other programs, so only a launcher puts them on the path.
const LAUNCHER: &str = include_str!("toolchain.sh");
/// What the launcher's variables start with.
const PREFIX: &str = "MLKILN_TOOL_";

pub(crate) fn is_toolchain_program(name: &str) -> bool {
    NATIVE.contains(&name) || SCRIPTS.contains(&name)
}

/// The toolchain's programs that a task names.
#[derive(Default)]
pub(crate) struct ToolchainPrograms {
    names: Vec<String>,
    tools: Vec<Tool>,
    variables: Vec<(&'static str, Text)>,
}

impl ToolchainPrograms {
    /// Adds one of the toolchain's programs.
    pub(crate) fn add(&mut self, planner: &Planner, name: &str) -> Result<()> {
        let is_script = SCRIPTS.contains(&name);
        if self.names.is_empty() {
            let tool = mlkiln_toolchain::tpu_mlir(planner)?.tool.clone();
            for &(variable, folders) in TPU_MLIR_ENV {
                let paths = folders.iter().map(|folder| tool.path(folder));
                self.variables.push((variable, Text::search_path(paths)));
            }
            self.tools.push(tool);
        }
        if (is_script || name == "tpuc-opt") && !self.has("CMAKE") {
            let cmake = mlkiln_toolchain::cmake(planner)?.tool.clone();
            self.variables.push(("CMAKE", cmake.path("bin")));
            self.tools.push(cmake);
        }
        if is_script && !self.has("PYTHON") {
            let python = mlkiln_toolchain::python(planner, &UPSTREAM)?;
            self.variables.push(("PYTHON", python.tool.path("bin")));
            self.tools.push(python.tool.clone());
        }
        self.names.push(name.to_owned());
        Ok(())
    }

    fn has(&self, variable: &str) -> bool {
        self.variables.iter().any(|known| known.0 == variable)
    }

    /// Gives `job` the launchers, and returns their folder for its PATH.
    pub(crate) fn assign(self, job: &mut Job<'_>) -> Result<Option<Text>> {
        if self.names.is_empty() {
            return Ok(None);
        }
        for name in &self.names {
            job.input(&format!("{FOLDER}/{name}"), Staged::Script(LAUNCHER))?;
        }
        job.env
            .extend(self.variables.into_iter().map(|(name, to)| (format!("{PREFIX}{name}"), to)));
        job.tools.extend(self.tools);
        job.shell_safe = true;
        job.uses_tmp = true;
        Ok(Some(Text::work() + "/" + FOLDER))
    }
}
