//! What git says of the repository that a project lies in. Nothing in the repository is changed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use mlkiln_plan::Problem;

/// A commit of a repository.
pub(crate) struct Revision {
    /// The repository's top folder, without links.
    pub(crate) top: PathBuf,
    pub(crate) commit: String,
}

/// How the working tree differs from a revision. Paths start from the repository's top.
#[derive(Default)]
pub(crate) struct Changes {
    /// The files of the revision that have been changed or removed.
    pub(crate) changed: BTreeSet<PathBuf>,
    /// The tracked files that the revision lacks.
    pub(crate) added: BTreeSet<PathBuf>,
    /// The files that git neither tracks nor ignores.
    pub(crate) untracked: BTreeSet<PathBuf>,
    /// The revision's symbolic links, which may lead to a file that has changed.
    pub(crate) links: BTreeSet<PathBuf>,
}

/// The commit that is checked out around `folder`, with `-dirty` if a tracked file differs from it.
pub(crate) fn describe_head(folder: &Path) -> Option<String> {
    folder.ancestors().find(|above| above.join(".git").exists())?;
    let commit = line(answer(git(folder).args(["rev-parse", "--verify", "HEAD"])).ok()?);
    let changes =
        answer(git(folder).args(["status", "--porcelain", "--untracked-files=no"])).ok()?;
    Some(if changes.is_empty() { commit } else { format!("{commit}-dirty") })
}

impl Revision {
    /// Finds the commit `name` of the repository around `folder`. A branch that a fresh clone has
    /// not checked out is found under `origin/`.
    pub(crate) fn find(folder: &Path, name: &str) -> Result<Self> {
        let top = answer(git(folder).args(["rev-parse", "--show-toplevel"])).map_err(|error| {
            Problem::new(format_args!("--base needs a git repository: {error:#}"))
                .help("to compare two builds without one, use `mlkiln diff`")
        })?;
        let top = fs_err::canonicalize(OsStr::from_bytes(top.trim_ascii_end()))?;
        let commit_of = |name: &str| {
            let mut command = git(&top);
            command.args(["rev-parse", "--verify", "--end-of-options"]);
            answer(command.arg(format!("{name}^{{commit}}"))).ok().map(line)
        };
        let Some(commit) = commit_of(name).or_else(|| commit_of(&format!("origin/{name}"))) else {
            let problem = Problem::new(format_args!("git knows no revision `{name}`"));
            bail!(problem.help("check its name; a shallow clone must `git fetch` it first"));
        };
        Ok(Self { top, commit })
    }

    /// How the working tree differs from this revision.
    pub(crate) fn changes(&self) -> Result<Changes> {
        let ask = |arguments: &[&str]| answer(git(&self.top).args(arguments));
        let mut changes = Changes::default();
        let options = ["--name-status", "-z", "--no-renames", "--ignore-submodules=dirty"];
        let listed = ask(&[&["diff"][..], &options, &[&self.commit, "--"]].concat())?;
        let mut fields = fields(&listed);
        while let (Some(status), Some(file)) = (fields.next(), fields.next()) {
            let files = if status == b"A" { &mut changes.added } else { &mut changes.changed };
            files.insert(path(file));
        }
        let listed = ask(&["ls-files", "-z", "--others", "--exclude-standard"])?;
        changes.untracked = self::fields(&listed).map(path).collect();
        let listed = ask(&["ls-tree", "-r", "-z", &self.commit])?;
        let links = self::fields(&listed).filter(|entry| entry.starts_with(b"120000 "));
        changes.links = links
            .filter_map(|entry| entry.splitn(2, |&byte| byte == b'\t').nth(1))
            .map(path)
            .collect();
        Ok(changes)
    }

    /// Writes this revision's `files` below `folder`. `scratch` is a path that may be written to.
    pub(crate) fn write<'a>(
        &self,
        files: impl Iterator<Item = &'a PathBuf>,
        folder: &Path,
        scratch: &Path,
    ) -> Result<()> {
        fs_err::create_dir_all(scratch)?;
        let with_own_index = || {
            let mut command = git(&self.top);
            command.env("GIT_INDEX_FILE", scratch.join("index"));
            command.args(["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"]);
            command
        };
        answer(with_own_index().args(["read-tree", &self.commit]))?;
        let names = files.flat_map(|file| [file.as_os_str().as_bytes(), b"\0"]);
        fs_err::write(scratch.join("files"), names.collect::<Vec<_>>().concat())?;
        let mut command = with_own_index();
        command.args(["checkout-index", "-z", "--stdin", "--prefix"]).arg(folder.join(""));
        answer(command.stdin(fs_err::File::open(scratch.join("files"))?.into_file())).map(drop)
    }
}

fn git(folder: &Path) -> Command {
    let mut command = Command::new("git");
    command.arg("--no-optional-locks").current_dir(folder).stdin(Stdio::null());
    command
}

/// What `command` prints, if it succeeds.
fn answer(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().context("cannot run git")?;
    ensure!(output.status.success(), "git says: {}", line(output.stderr));
    Ok(output.stdout)
}

fn line(printed: Vec<u8>) -> String {
    String::from_utf8_lossy(&printed).trim().to_owned()
}

fn fields(listed: &[u8]) -> impl Iterator<Item = &[u8]> {
    listed.split(|&byte| byte == 0).filter(|field| !field.is_empty())
}

fn path(field: &[u8]) -> PathBuf {
    OsStr::from_bytes(field).into()
}
