//! Turns the paths in a target's settings into inputs. None is read from a delivered folder.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use mlkiln_graph::Input;

use crate::place::{OUT, Place};
use crate::planner::Planner;
use crate::problem::{Problem, nearest};
use crate::settings::Settings;
use crate::target::Target;

/// How many names in a folder are compared with a missing one, for a suggestion.
const MAX_NEIGHBOURS: usize = 10_000;

impl Planner {
    /// The absolute path for one that is written in Build.toml, with `~` expanded. What lies in a
    /// delivered folder is refused, since it may be stale: use [`input`](Self::input).
    pub fn path(&self, settings: &Settings, key: &str, written: &str) -> Result<PathBuf, Problem> {
        let path = self.file().resolve(written);
        self.ensure_ordinary(settings, key, written, &path)?;
        Ok(path)
    }

    /// Refuses the absolute `path` if it leads into a delivered folder. It is for a file that a
    /// kind has found by way of `written`, such as one inside that folder.
    pub fn ensure_ordinary(
        &self,
        settings: &Settings,
        key: &str,
        written: &str,
        path: &Path,
    ) -> Result<(), Problem> {
        let folder = match self.file().place_at(path) {
            Place::Ordinary { .. } => return Ok(()),
            Place::Leftover { name } => return Err(self.leftover(settings, key, written, &name)),
            Place::Out => "",
            Place::Output { target, .. } => self.file().targets()[target].name(),
        };
        let message = format!(
            "`{key}` cannot be another target's output, and `{written}` leads to {OUT}/{folder}"
        );
        let problem = settings.item_problem(key, written, message);
        Err(problem.help("it is read before anything runs; copy it out of out/ and name the copy"))
    }

    /// The file for a path that is written under `key`: a user's file, or an output of the target
    /// `NAME` if it leads into `out/NAME/`. The key's type must be [`Path`](crate::Type::Path).
    pub fn input(&self, settings: &Settings, key: &str, written: &str) -> Result<Input> {
        let refuse =
            |what: &str| settings.item_problem(key, written, format!("`{written}` {what}"));
        match self.place_of(written) {
            Place::Output { target, inside: Some(inside) } => {
                let root = self.output_of(settings, key, written, target, Some(&inside))?;
                Ok(Input::Output(root, inside))
            }
            Place::Output { inside: None, .. } | Place::Out => {
                bail!(refuse("is a folder, where a file is needed"))
            }
            Place::Leftover { name } => bail!(self.leftover(settings, key, written, &name)),
            Place::Ordinary { .. } => {
                let path = self.file().resolve(written);
                match path.metadata() {
                    Ok(found) if found.is_file() => {
                        Ok(Input::Source(self.files().file_with(path, &found)?))
                    }
                    Ok(_) => bail!(refuse("is not a regular file")),
                    Err(error) => bail!(self.missing(settings, key, written, &error)),
                }
            }
        }
    }

    /// The problem of an input that cannot be found.
    pub fn missing(
        &self,
        settings: &Settings,
        key: &str,
        written: &str,
        error: &std::io::Error,
    ) -> Problem {
        let problem = |message: String| settings.item_problem(key, written, message);
        if error.kind() != ErrorKind::NotFound {
            return problem(format!("cannot read `{written}`: {error}"));
        }
        if let Place::Ordinary { real, .. } = self.place_of(written)
            && let Some((name, _)) = self.file().places.split_below_out(&real)
        {
            let message =
                format!("the input `{written}` does not exist, and no target is named `{name}`");
            return problem(message).suggest(name, self.file().targets().iter().map(Target::name));
        }
        let path = self.file().resolve(written);
        let mut dangling = path.ancestors().filter(|link| !link.exists());
        if let Some((link, destination)) =
            dangling.find_map(|link| Some((link, link.read_link().ok()?)))
        {
            let link = link.strip_prefix(self.root()).unwrap_or(link).display();
            let destination = destination.display();
            return problem(format!("`{link}` is a link to nothing: {destination} does not exist"))
                .help("make what it points to, or mend the link");
        }
        let problem = problem(format!("the input `{written}` does not exist"));
        let beside = path.parent().and_then(|folder| folder.read_dir().ok());
        let beside = beside.into_iter().flatten().flatten().take(MAX_NEIGHBOURS);
        let names: Vec<_> =
            beside.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let folder = settings.item(key, written).map_or("", |value| &value.span.document.folder);
        match nearest(&name, names.iter().map(String::as_str)) {
            Some(near) => problem.help(format_args!("did you mean `{near}`?")),
            None if folder.is_empty() => {
                problem.help(format_args!("paths are relative to {}", self.root().display()))
            }
            None => problem.help(format_args!(
                "paths are relative to {}; write //PATH for a file of the root",
                self.root().join(folder).display()
            )),
        }
    }
}
