//! The programs that a task runs. Each is looked up as the task will look it up, so the one in the
//! key is the one that runs.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use mlkiln_exec::{Job, SYSTEM_PATH, Text, Tool, find_program};
use mlkiln_plan::{Place, Planner, Problem, Settings, program_from_root};

use crate::finder::{Finder, Written};
use crate::task::Task;
use crate::toolchain::{ToolchainPrograms, is_toolchain_program};

/// What goes on a task's PATH.
#[derive(Default)]
pub(crate) struct Programs {
    /// Programs that exist before the build, sorted by name.
    tools: Vec<Tool>,
    /// The folders of the tools that other targets make. If `env` sets PATH, which then has no
    /// launchers, they are the folders of all tools that are named by a path.
    folders: Vec<Text>,
    /// Whether `env` leads to a program that a farm's worker need not have.
    needs_this_machine: bool,
    toolchain: ToolchainPrograms,
}

impl Programs {
    /// Finds the command's first word and its `tools`. Those of the project join its inputs.
    pub(crate) fn find<'a>(
        planner: &Planner,
        settings: &Settings,
        task: &'a Task<'a>,
        inputs: &mut Finder<'a>,
    ) -> Result<Self> {
        let mut programs = Self::default();
        let own_path = task.variables.search_path();
        let (paths, names): (Vec<&str>, Vec<&str>) =
            task.tools.iter().partition(|text| text.contains('/'));
        let mut outside_folders = Vec::new();
        for &text in &paths {
            let written = Written { key: "tools", text };
            let is_built = matches!(planner.place_of(text), Place::Output { inside: Some(_), .. });
            if !is_built {
                programs.add_tool(settings, written, &*at_path(planner, settings, written)?)?;
            }
            if is_built || !text.starts_with('/') {
                inputs.add(written)?;
            }
            if is_built || own_path.is_some() {
                let folder = text.rsplit_once('/').map_or("", |(folder, _)| folder);
                programs.folders.push(match inputs.path_of(written) {
                    Ok(path) if is_built || !text.starts_with('/') => {
                        Text::work() + "/" + path.folders().next_back().unwrap_or(".")
                    }
                    _ if text.starts_with(['/', '~']) => {
                        outside_folders.push(folder);
                        planner.file().resolve(folder).to_string_lossy().into_owned().into()
                    }
                    _ => Text::work() + "/" + folder,
                });
            }
        }
        programs.needs_this_machine = !outside_folders.is_empty();

        let first = task.program.iter().map(|text| Written { key: "run", text });
        for written in first.chain(names.iter().map(|&text| Written { key: "tools", text })) {
            let text = written.text;
            let is_among_tools = || paths.iter().any(|path| path.rsplit('/').next() == Some(text));
            if text.starts_with('/') {
                programs.add_tool(settings, written, &*at_path(planner, settings, written)?)?;
            } else if text.contains('/') {
                inputs.add(written)?;
            } else if written.key == "run" && is_among_tools() {
                continue;
            } else if own_path.is_none()
                && is_toolchain_program(text)
                && find_program(text).is_none()
            {
                programs.toolchain.add(planner, text)?;
            } else if let Some(path) = own_path {
                let folders = outside_folders.iter().copied().chain(path.split(':'));
                programs.add_from(folders, planner, settings, written, inputs)?;
            } else {
                let on_callers_path = || {
                    let path = find_program(text).ok_or_else(|| {
                        not_found(settings, written).help(
                            "install it, or put its folder on PATH; write ./NAME for a file of the project",
                        )
                    })?;
                    tool_at(planner, settings, written, &path)
                };
                programs.add_tool(settings, written, &*planner.shared(text, on_callers_path)?)?;
            }
        }
        programs.tools.sort_by(|a, b| a.name().cmp(b.name()));
        Ok(programs)
    }

    /// Puts them on the PATH of `job`, which has its variables already.
    pub(crate) fn assign(mut self, job: &mut Job<'_>) -> Result<()> {
        self.folders.extend(self.toolchain.assign(job)?);
        job.programs = self.tools;
        job.local_only |= self.needs_this_machine;
        match job.env.get_mut("PATH") {
            Some(path) => *path = Text::search_path(self.folders.into_iter().chain([path.clone()])),
            None => job.path = self.folders,
        }
        Ok(())
    }

    /// Adds the first program of this name in `folders`, which are those of a PATH in `env`.
    fn add_from<'f>(
        &mut self,
        folders: impl Iterator<Item = &'f str>,
        planner: &Planner,
        settings: &Settings,
        written: Written<'_>,
        inputs: &mut Finder<'_>,
    ) -> Result<()> {
        let mut may_be_built = false;
        for folder in folders {
            let spelt =
                format!("{}/{}", if folder.is_empty() { "." } else { folder }, written.text);
            let spelt = program_from_root(settings.folder(), &spelt).into_owned();
            let path = planner.file().resolve(&spelt);
            let is_absolute = spelt.starts_with('/');
            if !is_absolute && matches!(planner.place_of(&spelt), Place::Output { .. }) {
                // The task finds there only what `inputs` names, and that is in its key.
                may_be_built = true;
            } else if is_absolute && is_program(&path) {
                self.needs_this_machine |= !SYSTEM_PATH.split(':').any(|system| system == folder);
                return self.add_tool(
                    settings,
                    written,
                    &tool_at(planner, settings, written, &path)?,
                );
            } else if is_program(&path) {
                return inputs.add_program(written, &spelt);
            }
        }
        if is_toolchain_program(written.text) {
            return self.toolchain.add(planner, written.text);
        }
        if may_be_built {
            return Ok(());
        }
        bail!(not_found(settings, written).help(
            "it is looked up on the PATH that `env` gives, in which `$PATH` is not expanded; add its folder there"
        ))
    }

    fn add_tool(&mut self, settings: &Settings, written: Written<'_>, tool: &Tool) -> Result<()> {
        match self.tools.iter().find(|known| known.name() == tool.name()) {
            None => self.tools.push(tool.clone()),
            Some(known) if known.digest() == tool.digest() => {}
            Some(_) => {
                let message = format!("two different tools are named `{}`", tool.name());
                bail!(settings.item_problem(written.key, written.text, message));
            }
        }
        Ok(())
    }
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

/// The program that is written as a path.
fn at_path(planner: &Planner, settings: &Settings, written: Written<'_>) -> Result<Arc<Tool>> {
    planner.shared(written.text, || {
        let path = planner.path(settings, written.key, written.text)?;
        match path.metadata() {
            Ok(found) if found.is_file() => tool_at(planner, settings, written, &path),
            Err(error) if path.is_symlink() => {
                bail!(planner.missing(settings, written.key, written.text, &error))
            }
            _ => bail!(not_found(settings, written).help("install it, or correct the path")),
        }
    })
}

fn tool_at(
    planner: &Planner,
    settings: &Settings,
    Written { key, text }: Written<'_>,
    path: &Path,
) -> Result<Tool> {
    planner.ensure_ordinary(settings, key, text, path)?;
    Tool::program(text.rsplit('/').next().unwrap_or(text), path, planner.files())
}

fn not_found(settings: &Settings, Written { key, text }: Written<'_>) -> Problem {
    settings.item_problem(key, text, format_args!("the program `{text}` was not found"))
}
