//! All that decides what one use of a compiler makes, besides the sources.
//!
//! That is the commands that the driver would run, the content of their programs and of the files
//! that they name, and the system's headers. Each build preprocesses the includes anew, so a header
//! that comes to shadow another is seen like one that changes.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_cache::{Digest, Source};
use mlkiln_exec::{Command, Job, Text, Tool};
use mlkiln_graph::Node;
use mlkiln_plan::Planner;

use super::flags::with_named_files;
use super::listing;
use super::probe::{Answer, Probe, locate};

/// A compiler with its flags, and what it runs and reads for one kind of command.
pub struct Identity {
    driver: Tool,
    /// The flags, each in the pieces between which the project's folder stands.
    flags: Vec<Vec<String>>,
    /// The project's folder. As a tool, it is in a job by its name, so checkouts share their keys.
    project: Tool,
    programs: Vec<Program>,
    /// The digest of the commands, without the names that differ between runs and checkouts.
    commands: Digest,
    /// The digest of the headers' preprocessed text, macros included.
    declarations: Digest,
    /// The headers, and the files that the commands name, by their labels.
    files: BTreeMap<String, Source>,
    /// The reason why the compiler could not be identified, if there is one.
    failure: Option<String>,
}

/// A program that the driver runs.
struct Program {
    tool: Tool,
    /// Whether it is called by its bare name, so that a job must have it on PATH.
    on_path: bool,
}

impl Identity {
    /// Asks what the driver does for `arguments` and a source that includes `headers`.
    pub(super) fn find(
        planner: &Planner,
        probe: &Probe<'_>,
        arguments: &[&str],
        headers: &[&str],
    ) -> Result<Self> {
        let listed = probe.list_commands(arguments)?;
        let commands = listing::commands(&listed.stderr);
        let defines: Vec<_> = arguments.iter().copied().filter(|a| a.starts_with("-D")).collect();
        let (preprocessed, rule) = probe.preprocess(&defines, headers)?;

        let root = planner.root().to_string_lossy();
        let folder = probe.folder.to_string_lossy();
        let temporary = probe.temporary_folder().to_string_lossy().into_owned();
        let placeless = |word: &str| {
            let word = listing::without_temporary_name(word, &temporary);
            word.replace(&*folder, "$JOB").replace(&*root, "$PROJECT")
        };

        let mut named = Vec::new();
        let mut folders = Vec::new();
        for words in &commands {
            named.extend(listing::possible_inputs(&words[1..]));
            folders.extend(listing::library_folders(&words[1..]));
        }
        named.extend(probe.flags.iter().filter_map(|flag| flag.strip_prefix('@')).map(Into::into));
        let mut paths = listing::prerequisites(&rule);
        paths.extend(with_named_files(named, &folders)?);
        let is_input = |path: &&PathBuf| {
            path.is_absolute() && !path.starts_with(&probe.folder) && path.is_file()
        };
        let mut files = BTreeMap::new();
        for path in paths.iter().filter(is_input) {
            files.insert(placeless(&path.to_string_lossy()), planner.files().file(path)?);
        }

        let lines = commands.iter().map(|words| {
            let arguments = words[1..].iter().map(|word| placeless(word));
            (file_name(&words[0]), arguments.collect::<Vec<_>>())
        });
        if let (Some(name), Some(version)) =
            (probe.driver.file_name(), listing::version(&listed.stderr))
        {
            planner.note(&["tools", &name.to_string_lossy()], version.trim());
        }
        let lines = (listing::version(&listed.stderr), lines.collect::<Vec<_>>());
        // Some compilers are one program that lists nothing. A script is never the whole compiler.
        let failure = if commands.is_empty() && is_script(probe.driver)? {
            Some(failure(probe, "lists no commands for `-###`", &listed))
        } else if !preprocessed.succeeded {
            Some(failure(probe, "fails to preprocess with `-E`", &preprocessed))
        } else {
            None
        };
        Ok(Self {
            driver: Tool::program("cc", probe.driver, planner.files())?,
            flags: probe.flags.iter().map(|flag| around_project(flag, &root)).collect(),
            project: Tool::new(
                "project",
                Digest::of("project"),
                Arc::new(planner.root().to_owned()),
            ),
            programs: programs(planner, probe, &commands)?,
            commands: Digest::of_value("compiler commands", &(lines, failure.is_some())),
            declarations: Digest::of(&preprocessed.stdout),
            files,
            failure,
        })
    }

    /// Keys `node` on all of it.
    pub fn declare(&self, node: Node) -> Node {
        let node = self.tools().fold(node, Node::tool);
        let node = self.files.iter().fold(node, |node, (label, file)| node.source(&**label, file));
        node.setting("flags", shell_words::join(self.flags.iter().map(|pieces| pieces.join("."))))
            .digest("what the compiler runs", self.commands)
            .digest("what the system's headers declare", self.declarations)
    }

    /// All of it as one digest, for a node that [declares](Self::declare) another identity.
    pub fn digest(&self) -> Digest {
        let tools: Vec<_> = self.tools().map(Tool::digest).collect();
        let files: Vec<_> = self.files.values().map(Source::digest).collect();
        Digest::of_value("compiler", &(tools, files, self.commands, self.declarations))
    }

    /// Fails if the compiler did not answer. Call it after the real command, whose own complaint
    /// about a wrong flag or a missing header is the better message.
    pub fn ensure_complete(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    /// A job without commands, in which the compiler can run.
    pub fn job(&self) -> Job<'static> {
        let mut job = Job::default();
        self.add_tools(&mut job);
        job
    }

    /// Lets the compiler run in `job`.
    pub fn add_tools(&self, job: &mut Job<'_>) {
        job.tools.push(self.driver.clone());
        job.tools.extend(self.project().cloned());
        for Program { tool, on_path } in &self.programs {
            if *on_path { &mut job.programs } else { &mut job.tools }.push(tool.clone());
        }
    }

    /// The driver with its flags.
    pub fn command(&self) -> Command {
        let whole = |pieces: &Vec<String>| {
            let texts = pieces.iter().map(Text::from);
            texts.reduce(|all, next| all + self.project.path("") + next).unwrap_or_default()
        };
        Command::new(self.driver.path("")).args(self.flags.iter().map(whole))
    }

    /// The project's folder, if a flag leads into it.
    fn project(&self) -> Option<&Tool> {
        self.flags.iter().any(|pieces| pieces.len() > 1).then_some(&self.project)
    }

    fn tools(&self) -> impl Iterator<Item = &Tool> {
        let programs = self.programs.iter().map(|program| &program.tool);
        [&self.driver].into_iter().chain(self.project()).chain(programs)
    }
}

/// The pieces of `flag` before and after each path that leads into the folder `root`.
fn around_project(flag: &str, root: &str) -> Vec<String> {
    let mut pieces: Vec<_> = flag.split(&format!("{root}/")).map(String::from).collect();
    pieces[1..].iter_mut().for_each(|piece| piece.insert(0, '/'));
    pieces
}

/// The programs of `commands` that exist. One that is missing fails the real command.
fn programs(
    planner: &Planner,
    probe: &Probe<'_>,
    commands: &[Vec<String>],
) -> Result<Vec<Program>> {
    let mut names: Vec<_> = commands.iter().map(|words| words[0].clone()).collect();
    // GCC links through collect2, which finds the linker by itself.
    if names.iter().any(|name| file_name(name) == "collect2") {
        names.push(probe.program_name("ld")?);
    }
    // The order must not depend on where the programs lie.
    names.sort_by(|a, b| (file_name(a), a).cmp(&(file_name(b), b)));
    names.dedup();
    let mut programs = Vec::new();
    for name in &names {
        if let Some(path) = locate(name) {
            let tool = Tool::program(file_name(name), &path, planner.files())?;
            programs.push(Program { tool, on_path: !name.contains('/') });
        }
    }
    Ok(programs)
}

fn file_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

fn is_script(program: &Path) -> Result<bool> {
    let mut start = Vec::new();
    fs_err::File::open(program)?.take(2).read_to_end(&mut start)?;
    Ok(start == b"#!")
}

fn failure(probe: &Probe<'_>, what: &str, answer: &Answer) -> String {
    let message = format!(
        "the C compiler {} {what}, so a change to it would go unnoticed\n\
         let it pass all arguments and all output through, or name the compiler behind it\n{:.600}",
        probe.driver.display(),
        answer.stderr
    );
    message.trim_end().to_owned()
}
