//! Projects whose models, inputs and expected outputs come from JAX.

use std::fs::{self, File};
use std::process::Command;

use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, dev_dir, repository};

/// Installs JAX on first need, and gives its Python.
fn python() -> Command {
    fs::create_dir_all(dev_dir()).expect("the folder for installs");
    let lock = File::create(dev_dir().join("jax.lock")).expect("a lock file");
    lock.lock().expect("a file lock");
    succeed(Command::new(repository().join("tools/install-jax")).arg(dev_dir().join("jax")));
    Command::new(dev_dir().join("jax/bin/python"))
}

/// A project with a checked target for each of export.py's `models`, and `keys` in each.
pub fn exported(models: &[impl AsRef<str>], keys: &str) -> Project {
    let project = Project::new("");
    let mut export = python();
    export.arg("-B").arg(repository().join("tests/c_tools/export.py")).arg(keys);
    succeed(export.args(models.iter().map(AsRef::as_ref)).current_dir(&project.root));
    project
}

/// Builds all targets, and asserts that `count` checks ran.
#[track_caller]
pub fn assert_checks_pass(project: &Project, count: usize) {
    let run = project.build(&["--keep-going"]);
    assert_eq!(run.ran().iter().filter(|id| id.ends_with(":check")).count(), count);
}
