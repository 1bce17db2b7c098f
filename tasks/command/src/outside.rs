//! Inputs and programs that are used where they lie: those outside the project, and the programs of
//! a Python environment, which finds its packages by where it is.
//!
//! A task has its own folder and `HOME`, so `../data`, `~/data` and `.venv/bin/python` would lead
//! nowhere. A command that runs before the task's puts a link or a launcher at each such path.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mlkiln_cache::{Digest, TreePath};
use mlkiln_exec::{Command, Job, Tool};

use crate::shell::BASH;

/// `$1` has a component for each `../` of the longest path: the task's folder moves down by so many,
/// so that no link lands outside the job's own. Then come a kind, a path and a destination for each.
const PREPARE: &str = r#"PATH=/usr/bin:/bin
if [ -n "$1" ]; then
  here=$PWD deep=$PWD.above/$1
  mkdir -p "$deep"; mv "$here" "$deep/.project"; ln -s "$deep/.project" "$here"
fi
shift
while [ $# -gt 0 ]; do
  path=$2
  case $path in '~/'*) path=$HOME/${path#'~/'} ;; esac
  mkdir -p -- "${path%/*}"
  case $1 in
    link) ln -sT -- "$3" "$path" ;;
    launcher) printf '#!/bin/bash\nexec %q "$@"\n' "$3" >"$path"; chmod +x -- "$path" ;;
  esac
  shift 3
done"#;

/// A written path that leaves the project.
pub(crate) struct Outside {
    /// How it starts: `/`, `~/`, or `../` once or more.
    pub(crate) start: String,
    /// The rest, in normal form. It is empty for `..` or `~` alone.
    pub(crate) rest: String,
}

impl Outside {
    /// Splits a path that does not lie in the project.
    pub(crate) fn of(written: &str) -> Self {
        let mut parts = written.split('/').peekable();
        let mut start = match parts.next_if(|first| matches!(*first, "" | "~")) {
            Some(first) => format!("{first}/"),
            None => String::new(),
        };
        let mut rest = Vec::new();
        for part in parts.filter(|part| !matches!(*part, "" | ".")) {
            if part != ".." {
                rest.push(part);
            } else if rest.pop().is_none() {
                start += "../";
            }
        }
        Self { start, rest: rest.join("/") }
    }
}

/// The folder of the virtual or conda environment that has `program` in its `bin`.
pub(crate) fn environment_of(program: &Path) -> Option<&Path> {
    let folder = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
    ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists()).then_some(folder)
}

/// What a task uses where it lies, by the path that its command has for it.
#[derive(Default)]
pub(crate) struct InPlace(BTreeMap<String, Destination>);

enum Destination {
    Data(PathBuf),
    /// It gets a launcher, which unlike a link lets it find the files beside it.
    Program(PathBuf),
}

impl InPlace {
    /// Makes `path` lead to the file or folder `real`.
    pub(crate) fn add_data(&mut self, path: String, real: PathBuf) {
        self.0.entry(path).or_insert(Destination::Data(real));
    }

    /// Makes `path` run the program `real`.
    pub(crate) fn add_program(&mut self, path: String, real: PathBuf) {
        self.0.insert(path, Destination::Program(real));
    }

    /// Lets `job` reach them. Their real paths are its tools, so they are in no key.
    pub(crate) fn prepare(&self, job: &mut Job<'_>) {
        let mut arguments = Vec::new();
        let mut levels = 0;
        for (path, destination) in &self.0 {
            let (kind, real, root) = match destination {
                Destination::Data(real) => ("link", real, &**real),
                Destination::Program(real) => {
                    ("launcher", real, environment_of(real).unwrap_or(real))
                }
            };
            let name = format!("in-place-{}", job.tools.len());
            let tool = Tool::new(name, Digest::of(path), Arc::new(root.to_owned()));
            if self.needs_stand_in(path, job) {
                let inside = TreePath::below(root, real);
                let destination = tool.path(inside.as_ref().map_or("", TreePath::as_str));
                arguments.extend([kind.into(), path.into(), destination]);
                levels = levels.max(path.split('/').filter(|part| *part == "..").count());
            }
            job.tools.push(tool);
            job.local_only = true;
        }
        if !arguments.is_empty() {
            let command = Command::new(BASH).args(["-ec", PREPARE, "mlkiln"]);
            job.commands.insert(0, command.arg("_/".repeat(levels)).args(arguments));
        }
    }

    /// Whether `path` lies among the job's own files. A stand-in elsewhere would replace the user's.
    fn needs_stand_in(&self, path: &str, job: &Job<'_>) -> bool {
        let is_below_link =
            path.match_indices('/').any(|(end, _)| self.0.contains_key(&path[..end]));
        let has_own_home = job.env.contains_key("HOME") || job.secrets.contains_key("HOME");
        let leaves_private_home = path.starts_with("~/") && (has_own_home || path.contains("/../"));
        !(path.starts_with('/') || is_below_link || leaves_private_home)
    }
}
