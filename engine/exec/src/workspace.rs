//! A job's private folder.
//!
//! ```text
//! work/   inputs and outputs      home/, tmp/   HOME and TMPDIR
//! bin/    launchers for programs  tools/        links to tools whose own path is not safe
//! ```

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail};
use fs_err::os::unix::fs::OpenOptionsExt;
use mlkiln_cache::{Content, Mode, Scratch, Store, Tree, TreePath};
use walkdir::{DirEntry, WalkDir};

use crate::observe::{Observation, Trace};
use crate::tool::find_on;
use crate::{Command, Job, SYSTEM_PATH, Segment, Staged, Text, check_interrupt, is_shell_safe};

/// A wrapper such as ccache's `gcc` looks for the real program on PATH, finds the launcher, and
/// would go round for ever.
const LAUNCHER: &str = r#"#!/bin/sh
export MLKILN_LAUNCHES=$((${MLKILN_LAUNCHES:-0} + 1))
if [ "$MLKILN_LAUNCHES" -gt 100 ]; then
  echo "mlkiln: ${0##*/} keeps calling itself; if it is a wrapper, name the program behind it" >&2
  exit 1
fi
"#;

/// The time of all that a job finds in its folder, since 1970: the start of the year 2000. A zip
/// archive cannot hold a time before 1980.
pub const INPUT_TIME: Duration = Duration::from_secs(946_684_800);

/// The folder that a job ran in. It is removed when this is dropped.
#[derive(Debug)]
pub struct Workspace {
    pub(crate) root: PathBuf,
    work: PathBuf,
    pub(crate) tools: BTreeMap<String, PathBuf>,
}

impl Workspace {
    /// Creates the folder in `scratch` and fills it with the job's inputs.
    pub(crate) fn stage(job: &Job<'_>, store: &Store, scratch: &Scratch) -> Result<Self> {
        // Tools that ask for their working folder get the real path, so PWD must be that too.
        let root = scratch.fresh_path();
        fs_err::create_dir(&root)?;
        let root = fs_err::canonicalize(root)?;
        let workspace = Self { work: root.join("work"), root, tools: BTreeMap::new() };
        for name in ["work", "home", "tmp"] {
            fs_err::create_dir(workspace.root.join(name))?;
        }
        store.prefetch(job.inputs.values().flat_map(|staged| match staged {
            Staged::Stored(content) => content.sections.clone(),
            _ => Vec::new(),
        }))?;
        let files = job.inputs.keys().chain(&job.outputs).chain(&job.optional_outputs);
        let folders = files.filter_map(|path| path.folders().next_back());
        let run_in = job.commands.iter().filter_map(|c| c.folder.as_ref().map(TreePath::as_str));
        for folder in folders.chain(run_in) {
            fs_err::create_dir_all(workspace.work.join(folder))?;
        }
        for (path, staged) in &job.inputs {
            check_interrupt()?;
            write(staged, store, &workspace.work.join(path))?;
        }
        for entry in WalkDir::new(&workspace.work) {
            fs_err::File::open(entry?.path())?.file().set_modified(UNIX_EPOCH + INPUT_TIME)?;
        }
        Ok(workspace)
    }

    /// Installs the job's tools if need be, and puts its programs on PATH.
    pub(crate) fn add_tools(&mut self, job: &Job<'_>) -> Result<()> {
        for tool in job.tools.iter().chain(&job.programs) {
            if self.tools.contains_key(tool.name()) {
                continue;
            }
            let mut root = tool.root()?;
            if job.shell_safe && root.is_dir() && !is_shell_safe(&root) {
                let link = self.root.join("tools").join(tool.name());
                fs_err::create_dir_all(self.root.join("tools"))?;
                fs_err::os::unix::fs::symlink(&root, &link)?;
                root = link;
            }
            self.tools.insert(tool.name().to_owned(), root);
        }
        // A launcher, unlike a link, lets a program find the files beside it.
        for program in &job.programs {
            let system = find_on(SYSTEM_PATH.as_ref(), program.name());
            if job.path.is_empty() && system.as_ref() == self.tools.get(program.name()) {
                continue;
            }
            fs_err::create_dir_all(self.root.join("bin"))?;
            let real = quote(self.tools[program.name()].as_os_str().as_bytes());
            let script = [LAUNCHER.as_bytes(), b"exec ", &real[..], b" \"$@\"\n"].concat();
            create(&self.root.join("bin").join(program.name()), Mode::Executable)?
                .write_all(&script)?;
        }
        Ok(())
    }

    /// The folder that held the inputs and now holds the outputs.
    pub fn folder(&self) -> &Path {
        &self.work
    }

    /// A path in it.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.work.join(relative)
    }

    /// The output `path` and all below it. Links are followed.
    pub(crate) fn walk(&self, path: &TreePath) -> impl Iterator<Item = Result<DirEntry>> {
        let explain = move |error: walkdir::Error| {
            let link = error.path().filter(|link| link.is_symlink() && !link.exists());
            match link.and_then(|link| link.strip_prefix(&self.work).ok()) {
                Some(link) => anyhow!(
                    "the output `{}` is a link to nothing; remove it in the command",
                    link.display()
                ),
                None => anyhow!(error).context(format!("cannot read the output `{path}`")),
            }
        };
        WalkDir::new(self.path(path)).follow_links(true).into_iter().map(move |entry| {
            check_interrupt()?;
            entry.map_err(explain)
        })
    }

    /// What links among the `outputs` lead to outside this folder. [`store`](Self::store) reads that
    /// on the job's behalf, so call this first.
    pub fn behind_links(&self, outputs: &[&TreePath]) -> Result<Observation> {
        let mut trace = Trace::new(&self.root, Vec::new());
        for entry in outputs.iter().flat_map(|path| self.walk(path)) {
            match entry? {
                folder if folder.file_type().is_dir() => trace.list(folder.path()),
                file => trace.read(file.path()),
            }
        }
        Ok(trace.finish())
    }

    /// Stores the file or folder `path`, under the same path. Links are followed.
    pub fn store(&self, store: &Store, path: &TreePath) -> Result<Tree> {
        let mut tree = Tree::new();
        for entry in self.walk(path) {
            let entry = entry?;
            let name = TreePath::below(&self.work, entry.path())?;
            if !entry.file_type().is_dir() {
                let content = store.put_file(entry.path());
                tree.insert(name, content.with_context(|| format!("cannot store `{path}`"))?);
            } else if fs_err::read_dir(entry.path())?.next().is_none() {
                tree.insert(name, Content::folder());
            }
        }
        Ok(tree)
    }

    pub(crate) fn expand(&self, text: &Text) -> Result<OsString> {
        text.expand(|segment| match segment {
            Segment::Tool(name) => match self.tools.get(name) {
                Some(root) => Ok(root.into()),
                None => bail!("the job uses the tool {name} without listing it"),
            },
            _ => Ok(self.work.clone().into()),
        })
    }

    pub(crate) fn folder_of(&self, command: &Command) -> PathBuf {
        command.folder.as_ref().map_or(self.work.clone(), |folder| self.path(folder))
    }

    pub(crate) fn environment(&self, job: &Job<'_>) -> Result<BTreeMap<String, OsString>> {
        let launchers = (!job.programs.is_empty()).then(|| Ok(self.root.join("bin").into()));
        let folders = launchers.into_iter().chain(job.path.iter().map(|text| self.expand(text)));
        let path = folders.chain([Ok(SYSTEM_PATH.into())]).collect::<Result<Vec<OsString>>>()?;
        let mut env = BTreeMap::from([
            ("HOME".to_owned(), self.root.join("home").into()),
            ("TMPDIR".to_owned(), self.root.join("tmp").into()),
            // Python would hold back what it prints into a pipe, and a long job would seem silent.
            ("PYTHONUNBUFFERED".to_owned(), "1".into()),
            ("PATH".to_owned(), path.join(":".as_ref())),
        ]);
        for (name, value) in &job.env {
            env.insert(name.clone(), self.expand(value)?);
        }
        env.extend(job.secrets.iter().map(|(name, value)| (name.clone(), value.into())));
        Ok(env)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        Scratch::remove(&self.root);
    }
}

fn write(staged: &Staged<'_>, store: &Store, path: &Path) -> Result<()> {
    match staged {
        Staged::Stored(content) => store.write_file(content, path).map(drop),
        Staged::Script(text) => Ok(create(path, Mode::Executable)?.write_all(text.as_bytes())?),
        Staged::Source(source) => source.copy_to(&mut create(path, source.mode())?),
        Staged::Bytes(bytes) => Ok(create(path, Mode::Plain)?.write_all(bytes)?),
        Staged::Generated(generate) => generate(create(path, Mode::Plain)?.file_mut())
            .with_context(|| format!("cannot write {}", path.display())),
    }
}

pub(crate) fn create(path: &Path, mode: Mode) -> Result<fs_err::File> {
    let mode = if mode == Mode::Executable { 0o777 } else { 0o666 };
    Ok(fs_err::File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(true)
        .mode(mode)
        .open(path)?)
}

/// Any bytes as one word of the shell.
pub(crate) fn quote(bytes: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = bytes.split(|&byte| byte == b'\'').collect();
    [b"'", &parts.join(&b"'\\''"[..])[..], b"'"].concat()
}
