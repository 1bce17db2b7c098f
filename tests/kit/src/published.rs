//! The cases of tests/published: small checkpoints in published layouts, held against transformers.

use serde_json::{Map, Value};

use crate::{Project, repository, upstream};

/// How far a module in float32 may be from transformers, as a share of the result's length. Most are
/// within 1e-5; the interpreter's tanh GELU is within 5e-4.
const INTERPRETED: f64 = 1e-3;
/// The same for a bmodel, whose states are in 16 bits.
const EMULATED: f64 = 0.05;

/// A project with a checkpoint and a target for each of some cases.
pub struct Published {
    project: Project,
    /// Each case's table of cases.toml.
    cases: Map<String, Value>,
}

impl Published {
    /// Writes the checkpoints of these cases, or of all, and checks the modules that the bridge makes.
    pub fn write(names: &[&str]) -> Self {
        let project = Project::new("").with_env("MLKILN_PYTHON", upstream::environment());
        let cases = check(&project, "write", names, INTERPRETED);
        let table = |(name, case): (&String, &Value)| {
            let keys = case["keys"].as_object().expect("a case has keys").iter();
            let lines: String = keys.map(|(key, value)| format!("{key} = {value}\n")).collect();
            format!("[llm.{name}]\nmodel = '{name}'\nruntime = 'own'\n{lines}")
        };
        project.write("Build.toml", cases.iter().map(table).collect::<String>());
        Self { project, cases }
    }

    /// Builds all cases in one run. Each is delivered with its corrections, or refused with its cause.
    pub fn build(&self) {
        let run = self.project.try_build(&["--keep-going"]);
        let printed = &run.stderr;
        assert!(!printed.contains("Traceback"), "{printed}");
        for (name, case) in &self.cases {
            let is_built = self.project.path(format!("out/{name}/{name}.bmodel")).exists();
            if let Some(cause) = case["refused"].as_str() {
                assert!(!is_built && printed.contains(cause), "{name} is not refused:\n{printed}");
                continue;
            }
            assert!(is_built, "{name} is not built:\n{printed}");
            let start = format!("Correcting {name}: ");
            let said: Vec<_> = printed.lines().filter(|line| line.contains(&start)).collect();
            let expected = case["corrects"].as_array().map_or(&[][..], Vec::as_slice);
            let is_said = |words: &str| said.iter().any(|line| line.contains(words));
            assert!(
                said.len() == expected.len()
                    && expected.iter().filter_map(Value::as_str).all(is_said),
                "{name} should have the corrections {expected:?}, and has {said:?}"
            );
        }
    }

    /// Checks the bmodels that were built on the emulator.
    pub fn emulate(&self) {
        let built = self.cases.iter().filter(|(_, case)| case["refused"].is_null());
        let names: Vec<_> = built.map(|(name, _)| name.as_str()).collect();
        check(&self.project, "emulate", &names, EMULATED);
    }
}

/// Runs a `step` of check.py, and asserts that each case is within `tolerance` unless it is spoiled.
fn check(project: &Project, step: &str, names: &[&str], tolerance: f64) -> Map<String, Value> {
    let package = upstream::package();
    let within = |paths: [&str; 2]| std::env::join_paths(paths.map(|path| package.join(path)));
    let bridge = repository().join("tasks/llm/src/bridge");
    let mut python = upstream::command("python");
    let path = format!("{}:/usr/bin:/bin", package.join("bin").display());
    python.env("TPUC_ROOT", &package).env("PATH", path).env("OMP_NUM_THREADS", "1");
    python.env("LD_LIBRARY_PATH", within(["lib", "lib/third_party"]).expect("a path"));
    python
        .env("PYTHONPATH", std::env::join_paths([package.join("python"), bridge]).expect("a path"));
    python.arg("-B").arg(repository().join("tests/published/check.py"));
    upstream::succeed(python.arg(step).arg(&project.root).args(names).current_dir(&project.root));

    let cases: Map<_, _> = serde_json::from_str(&project.read("results.json")).expect("results");
    for (name, case) in &cases {
        let errors = case["errors"].as_object().expect("a case has errors");
        println!("{name}: {}", case["errors"]);
        let is_near = errors.values().all(|error| error.as_f64().is_some_and(|it| it < tolerance));
        assert_eq!(is_near, case["spoiled"].is_null(), "{name} is off by {errors:?}");
    }
    cases
}
