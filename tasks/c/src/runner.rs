//! The command through which a program for another machine runs: the key `runner`, or qemu for Coral.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use mlkiln_cache::Source;
use mlkiln_codegen::Profile;
use mlkiln_exec::{Command, Job, Tool, find_program};
use mlkiln_graph::Node;
use mlkiln_plan::{Planner, Settings, from_root, program_from_root};

const KEY: &str = "runner";

/// The processor that qemu is to play for Coral. Its default one has no vector unit.
const CORAL_IN_QEMU: [&str; 2] = ["QEMU_CPU", "rv32,v=true,vlen=128,vext_spec=v1.0"];

/// A program and its first arguments. The path of the model's program follows them.
#[derive(Clone)]
pub struct Runner {
    program: PathBuf,
    arguments: Vec<String>,
    /// The files of the project that the arguments name.
    files: Vec<PathBuf>,
    is_for_coral: bool,
}

impl Runner {
    /// The target's `runner`, or else the [usual one](Self::usual) of `profile`.
    pub fn of(planner: &Planner, settings: &Settings, profile: Profile) -> Result<Option<Self>> {
        let words = match &settings.texts(KEY)[..] {
            [] => return Self::usual(profile),
            [line] => shell_words::split(line).map_err(|error| settings.problem(KEY, error))?,
            words => words.iter().map(|&word| word.to_owned()).collect(),
        };
        let Some((name, written)) = words.split_first() else {
            bail!(settings.problem(KEY, "`runner` names no program"));
        };
        let folder = settings.folder_of(KEY);
        let name = &*program_from_root(folder, name);
        let program = match name.contains('/') {
            true => Some(planner.path(settings, KEY, name)?).filter(|path| path.is_file()),
            false => find_program(name),
        };
        let program = program.ok_or_else(|| {
            let problem = settings.problem(KEY, format_args!("the runner `{name}` was not found"));
            problem.help("install it, or give its path; Debian and Ubuntu have qemu in `qemu-user`")
        })?;
        planner.ensure_ordinary(settings, KEY, name, &program)?;
        let mut arguments = Vec::new();
        let mut files = Vec::new();
        // It runs in a private folder, so a path of the project's must be absolute.
        for word in written {
            let path = planner.root().join(&*from_root(folder, word));
            if word.is_empty() || !path.exists() {
                arguments.push(word.clone());
                continue;
            }
            planner.ensure_ordinary(settings, KEY, word, &path)?;
            arguments.push(path.display().to_string());
            files.extend(path.is_file().then_some(path));
        }
        Ok(Some(Self { program, arguments, files, is_for_coral: profile == Profile::Coral }))
    }

    /// qemu for Coral, and none for the other profiles.
    pub fn usual(profile: Profile) -> Result<Option<Self>> {
        if profile != Profile::Coral {
            return Ok(None);
        }
        let missing = "`qemu-riscv32` is not on PATH, but needed to run a model for Coral\n\
                       on Debian and Ubuntu, run `apt install qemu-user`";
        let program = find_program("qemu-riscv32").context(missing)?;
        Ok(Some(Self { program, arguments: Vec::new(), files: Vec::new(), is_for_coral: true }))
    }

    /// The start of a command in `job`, and `node` keyed on the files that it reads.
    pub fn in_job(&self, planner: &Planner, job: &mut Job, node: Node) -> Result<(Command, Node)> {
        let (command, files) = self.prepare(planner, job)?;
        Ok((command, Self::declare(job.tools.iter().fold(node, Node::tool), &files)))
    }

    /// The start of a command in `job`, and the files that it reads besides the job's tools.
    pub fn prepare(&self, planner: &Planner, job: &mut Job) -> Result<(Command, Vec<Source>)> {
        let tool = Tool::program(KEY, &self.program, planner.files())?;
        let command = Command::new(tool.path("")).args(&self.arguments);
        job.tools.push(tool);
        job.env.extend(self.variable().map(|[name, value]| (name.to_owned(), value.into())));
        let files = self.files.iter().map(|file| planner.files().file(file));
        Ok((command, files.collect::<Result<_>>()?))
    }

    /// Keys `node` on the `files` that a runner reads.
    pub fn declare(node: Node, files: &[Source]) -> Node {
        let add =
            |node: Node, (number, file)| node.source(format!("the runner's file {number}"), file);
        files.iter().enumerate().fold(node, add)
    }

    /// The command that runs `program` outside the graph.
    pub fn command(&self, program: &Path) -> std::process::Command {
        let mut command = std::process::Command::new(&self.program);
        command.args(&self.arguments).arg(program).envs(self.variable().map(<(_, _)>::from));
        command
    }

    fn variable(&self) -> Option<[&'static str; 2]> {
        self.is_for_coral.then_some(CORAL_IN_QEMU)
    }
}
