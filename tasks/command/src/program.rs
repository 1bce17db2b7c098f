//! The programs that a task runs, which enter its key.

use std::path::Path;

use anyhow::{Result, bail};
use mlkiln_exec::{Text, Tool, find_program};
use mlkiln_plan::{Place, Planner, Settings};

use crate::inputs::{Finder, Written};
use crate::task::Task;

/// What goes on a task's PATH.
#[derive(Default)]
pub(crate) struct Programs {
    /// Programs that exist before the build, sorted by name.
    pub(crate) tools: Vec<Tool>,
    /// The folders, within the task's own, of the tools that other targets make.
    pub(crate) folders: Vec<Text>,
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
        if let Some(text) = &task.program {
            let written = Written { key: "run", text };
            if is_relative_path(text) {
                inputs.add(written)?;
            } else {
                programs.add_tool(planner, settings, written)?;
            }
        }
        for &text in &task.tools {
            let written = Written { key: "tools", text };
            let is_built = text.contains('/')
                && matches!(planner.place_of(text), Place::Output { inside: Some(_), .. });
            if is_built {
                let path = inputs.path_of(written)?;
                let folder = path.folders().next_back().unwrap_or(".");
                programs.folders.push(Text::work() + "/" + folder);
            } else {
                programs.add_tool(planner, settings, written)?;
            }
            if is_built || is_relative_path(text) {
                inputs.add(written)?;
            }
        }
        programs.tools.sort_by(|a, b| a.name().cmp(b.name()));
        Ok(programs)
    }

    fn add_tool(
        &mut self,
        planner: &Planner,
        settings: &Settings,
        written: Written<'_>,
    ) -> Result<()> {
        let Written { key, text } = written;
        let tool = planner.shared(text, || locate(planner, settings, key, text))?;
        match self.tools.iter().find(|known| known.name() == tool.name()) {
            None => self.tools.push((*tool).clone()),
            Some(known) if known.digest() == tool.digest() => {}
            Some(_) => {
                let message = format!("two different tools are named `{}`", tool.name());
                bail!(settings.item_problem(key, text, message));
            }
        }
        Ok(())
    }
}

fn is_relative_path(word: &str) -> bool {
    word.contains('/') && !word.starts_with(['/', '~'])
}

fn locate(planner: &Planner, settings: &Settings, key: &str, word: &str) -> Result<Tool> {
    let path = if word.contains('/') {
        Some(planner.path(settings, key, word)?)
    } else {
        find_program(word)
    };
    let name = Path::new(word).file_name().and_then(|name| name.to_str());
    let Some((path, name)) = path.filter(|path| path.is_file()).zip(name) else {
        let problem =
            settings.item_problem(key, word, format_args!("the program `{word}` was not found"));
        bail!(
            problem.help(
                "install it, or put its folder on PATH; write ./NAME for a file of the project"
            )
        );
    };
    planner.ensure_ordinary(settings, key, word, &path)?;
    Tool::program(name, &path, planner.files())
}
