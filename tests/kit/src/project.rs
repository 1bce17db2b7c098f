//! A project in a temporary folder, with a cache of its own.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use crate::{Run, Running, toolchain_dir};

/// A project to run the binary in. Its folder and cache have spaces and accents in their paths.
#[derive(Clone)]
pub struct Project {
    temp: Arc<tempfile::TempDir>,
    /// The folder of Build.toml.
    pub root: PathBuf,
    /// The cache.
    pub cache: PathBuf,
    /// Variables for each run; `None` removes one.
    pub env: Vec<(String, Option<String>)>,
}

impl Project {
    /// A project with this Build.toml.
    pub fn new(build_toml: &str) -> Self {
        let temp = Arc::new(
            tempfile::Builder::new().prefix("mlkiln-test-").tempdir().expect("a temporary folder"),
        );
        let (root, cache) = (temp.path().join("my projèct"), temp.path().join("my cachè"));
        let project = Self { temp, root, cache, env: Vec::new() };
        project.write("Build.toml", build_toml);
        project
    }

    /// Another project that shares this one's cache.
    pub fn sibling(&self, name: &str, build_toml: &str) -> Self {
        let project = Self { root: self.outside(name), ..self.clone() };
        project.write("Build.toml", build_toml);
        project
    }

    /// The same project with a variable set for each run.
    pub fn with_env(mut self, name: &str, value: impl AsRef<Path>) -> Self {
        self.env.push((name.to_owned(), Some(value.as_ref().display().to_string())));
        self
    }

    /// A path in the project.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// A path beside the project, removed with it.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.temp.path().join(name)
    }

    /// Writes a file, creating its folder.
    pub fn write(&self, relative: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().expect("a file has a folder"))
            .expect("the folder can be made");
        fs::write(path, bytes).expect("the file can be written");
    }

    /// Writes a shell script that can be run.
    pub fn write_script(&self, relative: impl AsRef<Path>, body: &str) {
        self.write(&relative, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(self.path(relative), PermissionsExt::from_mode(0o755))
            .expect("a mode can be set");
    }

    /// Replaces `from`, which must be there, with `to` in a text file.
    #[track_caller]
    pub fn edit(&self, relative: &str, from: &str, to: &str) {
        let text = self.read(relative);
        assert!(text.contains(from), "{relative} has no {from:?}");
        self.write(relative, text.replace(from, to));
    }

    /// A text file.
    #[track_caller]
    pub fn read(&self, relative: impl AsRef<Path>) -> String {
        let path = self.path(relative);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// The binary under test, set up to run in the project.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command.args(arguments).current_dir(&self.root);
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("MLKILN_"))
        {
            command.env_remove(name);
        }
        command.env("MLKILN_CACHE_DIR", &self.cache).env("MLKILN_TOOLCHAIN_DIR", toolchain_dir());
        command.env("XDG_CONFIG_HOME", self.outside("no settings"));
        command.env_remove("GITHUB_STEP_SUMMARY").env_remove("CLICOLOR_FORCE");
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    /// Runs any command to its end.
    pub fn run(&self, arguments: &[&str]) -> Run {
        Running::start(self.command(arguments), None).finish()
    }

    /// Starts `mlkiln build` with a report.
    pub fn start_build(&self, arguments: &[&str]) -> Running {
        let folder = tempfile::tempdir_in(self.temp.path()).expect("a temporary folder").keep();
        let mut command = self.command(&["build", "--report"]);
        command.arg(folder.join("report.json")).args(arguments);
        Running::start(command, Some(folder.join("report.json")))
    }

    /// Runs `mlkiln build` with a report, whatever comes of it.
    pub fn try_build(&self, arguments: &[&str]) -> Run {
        self.start_build(arguments).finish()
    }

    /// Runs `mlkiln build`, which must succeed.
    #[track_caller]
    pub fn build(&self, arguments: &[&str]) -> Run {
        self.try_build(arguments).ok()
    }
}

/// The binary that cargo built beside the running test or benchmark, unless `MLKILN_TEST_BINARY`
/// names another, such as an earlier release.
pub fn binary() -> PathBuf {
    if let Some(other) = env::var_os("MLKILN_TEST_BINARY") {
        return other.into();
    }
    let test = env::current_exe().expect("the test has a path");
    let found = test
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join("mlkiln"))
        .find(|path| path.is_file());
    found.expect("the mlkiln binary is built with the tests of the root package")
}
