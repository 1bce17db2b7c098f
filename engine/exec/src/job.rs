//! Work that runs tools, as plain data: commands, an input tree and output paths.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use mlkiln_cache::{Content, Digest, Source, TreePath};
use serde::Serialize;

use crate::{Text, Tool};

/// Writes a file that is too big to hold and not worth storing.
type Generate<'a> = Arc<dyn Fn(&mut File) -> Result<()> + Send + Sync + 'a>;

/// What a file in a job's folder is made from.
#[derive(Clone)]
pub enum Staged<'a> {
    /// A program of mlkiln's own. It is executable, and part of the job's [digest](Job::digest).
    Script(&'static str),
    /// An output of another node.
    Stored(Content),
    /// A verified copy of a user's file.
    Source(Source),
    /// These bytes.
    Bytes(Vec<u8>),
    /// What the function writes.
    Generated(Generate<'a>),
}

/// One program with its arguments. No shell reads them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Command {
    /// The program, then its arguments. A program without a slash is looked up on the job's PATH.
    pub arguments: Vec<Text>,
    /// Where in the job's folder it runs. That folder is created.
    pub folder: Option<TreePath>,
}

impl Command {
    /// Runs `program` in the job's folder.
    pub fn new(program: impl Into<Text>) -> Self {
        Self { arguments: vec![program.into()], folder: None }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl Into<Text>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<Text>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Runs it in a subfolder.
    pub fn in_folder(self, folder: TreePath) -> Self {
        Self { folder: Some(folder), ..self }
    }
}

/// Commands that run one after another in a private folder, until one fails.
///
/// Their environment is `env`, a private `HOME` and `TMPDIR`, `PWD`, and a `PATH` of `programs`,
/// then `path`, then the system's folders. Their umask is 022. Nothing is inherited.
#[derive(Clone, Default)]
pub struct Job<'a> {
    /// What to run.
    pub commands: Vec<Command>,
    /// Variables, which may also replace `HOME`, `TMPDIR`, `PWD` and `PATH`.
    pub env: BTreeMap<String, Text>,
    /// Variables for the names that `env` lacks. Thousands of jobs can share them without a copy.
    pub default_env: &'static [(&'static str, &'static str)],
    /// Further variables, which are in no digest. The job fails if an output holds one's value.
    pub secrets: BTreeMap<String, String>,
    /// The names of the variables in `env` whose values came from the caller. Like `secrets`, they
    /// are masked in logs, and are written to no file that is kept.
    pub passed: BTreeSet<String>,
    /// Folders to put on PATH.
    pub path: Vec<Text>,
    /// The tools that [`Tool::path`] may refer to. The node must be keyed on those that matter.
    pub tools: Vec<Tool>,
    /// Single programs, put on PATH under their names.
    pub programs: Vec<Tool>,
    /// The folder's content before the first command.
    pub inputs: BTreeMap<TreePath, Staged<'a>>,
    /// Files or folders that must exist afterwards. The folders that hold them are created.
    pub outputs: Vec<TreePath>,
    /// Files or folders that are wanted if they exist afterwards.
    pub optional_outputs: Vec<TreePath>,
    /// Makes the paths of the folder and of all tools [safe in a shell](crate::is_shell_safe), for
    /// tools that do not quote them.
    pub shell_safe: bool,
    /// Lets a sandboxed job use `/tmp`, for tools that ignore `TMPDIR`.
    pub uses_tmp: bool,
    /// Keeps the job on this machine.
    pub local_only: bool,
}

impl<'a> Job<'a> {
    /// The identity of what it does: its commands, variables, scripts and output paths.
    ///
    /// Tools count by name only, and other inputs than scripts not at all. A node declares those
    /// itself, under labels that explain a change.
    pub fn digest(&self) -> Digest {
        let scripts: Vec<_> = self
            .inputs
            .iter()
            .filter_map(|(path, staged)| match staged {
                Staged::Script(text) => Some((path, text)),
                _ => None,
            })
            .collect();
        let programs: BTreeSet<_> = self.programs.iter().map(Tool::name).collect();
        let outputs = [&self.outputs, &self.optional_outputs].map(BTreeSet::from_iter);
        let job = (&self.commands, &self.env, &self.path, programs, scripts, outputs);
        let digest = Digest::of_value("job", &job);
        match self.default_env {
            [] => digest,
            defaults => Digest::of_value("job with default variables", &(digest, defaults)),
        }
    }

    /// The same job with its `default_env` among its `env`.
    pub(crate) fn with_whole_env(&self) -> Cow<'_, Self> {
        let mut job = Cow::Borrowed(self);
        for &(name, value) in self.default_env {
            job.to_mut().env.entry(name.to_owned()).or_insert_with(|| value.into());
        }
        job
    }

    /// Adds an input.
    pub fn input(&mut self, path: &str, staged: Staged<'a>) -> Result<&mut Self> {
        self.inputs.insert(TreePath::new(path)?, staged);
        Ok(self)
    }

    /// Adds a required output.
    pub fn output(&mut self, path: &str) -> Result<&mut Self> {
        self.outputs.push(TreePath::new(path)?);
        Ok(self)
    }
}
