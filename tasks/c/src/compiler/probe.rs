//! Asking a compiler's driver questions, in the environment that a job gives it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fs_err as fs;
use mlkiln_cache::{Scratch, Store};
use mlkiln_exec::{SYSTEM_PATH, find_program, spawn};

/// How long an answer may take. A real compiler needs some milliseconds.
const PATIENCE: Duration = Duration::from_secs(60);

/// Empty files for the arguments to name, since a driver may refuse an input that is missing.
const EMPTY_FILES: [&str; 4] = ["probe.c", "probe.S", "start.o", "coral.ld"];

/// A driver with a private folder to run in, which is removed when this is dropped.
pub struct Probe<'a> {
    pub driver: &'a Path,
    pub flags: &'a [String],
    pub folder: PathBuf,
}

/// What the driver printed, and whether it succeeded.
pub struct Answer {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl<'a> Probe<'a> {
    pub fn new(store: &Store, driver: &'a Path, flags: &'a [String]) -> Result<Self> {
        let folder = store.scratch().fresh_path();
        fs::create_dir(&folder)?;
        let probe = Self { driver, flags, folder: fs::canonicalize(folder)? };
        fs::create_dir(probe.temporary_folder())?;
        EMPTY_FILES.iter().try_for_each(|name| fs::write(probe.folder.join(name), ""))?;
        Ok(probe)
    }

    /// Where the driver puts the files that pass between its programs.
    pub fn temporary_folder(&self) -> PathBuf {
        self.folder.join("tmp")
    }

    /// The listing of the commands that the driver would run for `arguments`, on `stderr`.
    pub fn list_commands(&self, arguments: &[&str]) -> Result<Answer> {
        self.ask(&[&["-###"], arguments].concat())
    }

    /// Preprocesses a source that includes `headers`, with the further flags `defines`. Gives the
    /// text with its macros on `stdout`, and the rule for make that names the files that were read.
    pub fn preprocess(&self, defines: &[&str], headers: &[&str]) -> Result<(Answer, String)> {
        let source: String = headers.iter().map(|name| format!("#include <{name}>\n")).collect();
        fs::write(self.folder.join("probe.c"), source)?;
        let arguments = ["-w", "-E", "-P", "-dD", "-MD", "-MF", "probe.d", "probe.c"];
        let answer = self.ask(&[defines, &arguments].concat())?;
        let rule = fs::read(self.folder.join("probe.d")).unwrap_or_default();
        Ok((answer, String::from_utf8_lossy(&rule).into()))
    }

    /// The path or the bare name by which the driver calls `program`.
    pub fn program_name(&self, program: &str) -> Result<String> {
        let answer = self.ask(&[&format!("-print-prog-name={program}")])?;
        let name = Some(answer.stdout.trim()).filter(|name| answer.succeeded && !name.is_empty());
        Ok(name.unwrap_or(program).to_owned())
    }

    /// The machine that it compiles for, such as `arm-none-eabi`, if it says.
    pub fn machine(&self) -> Result<Option<String>> {
        let answer = self.ask(&["-dumpmachine"])?;
        Ok(Some(answer.stdout.trim().to_owned())
            .filter(|name| answer.succeeded && !name.is_empty()))
    }

    fn ask(&self, arguments: &[&str]) -> Result<Answer> {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| self.folder.join(name));
        let mut command = Command::new(self.driver);
        command.args(self.flags).args(arguments).current_dir(&self.folder).env_clear();
        command.env("PATH", SYSTEM_PATH).env("TMPDIR", self.temporary_folder());
        command.env("HOME", &self.folder).env("PWD", &self.folder).stdin(Stdio::null());
        command.stdout(fs::File::create(&stdout)?.into_file());
        command.stderr(fs::File::create(&stderr)?.into_file());
        let running =
            spawn(&mut command).with_context(|| format!("cannot run {}", self.driver.display()))?;
        let (ending, _) = running.wait(Some(Instant::now() + PATIENCE))?;
        let read = |path| anyhow::Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned());
        Ok(Answer { succeeded: ending.is_success(), stdout: read(stdout)?, stderr: read(stderr)? })
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        Scratch::remove(&self.folder);
    }
}

/// The file of a program that a driver calls by `name`: a path, or a name on the user's PATH.
pub fn locate(name: &str) -> Option<PathBuf> {
    match name.contains('/') {
        true => Some(PathBuf::from(name)).filter(|path| path.is_absolute() && path.is_file()),
        false => find_program(name),
    }
}
