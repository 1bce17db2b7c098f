//! What the command line lends to a kind's part of a command.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use mlkiln_cache::Record;
use mlkiln_driver::budget::Budgets;
use mlkiln_driver::build::{Built, TargetReport};
use mlkiln_exec::{check_interrupt, status};
use mlkiln_graph::{NodeRef, Outcome, Visit};
use mlkiln_plan::commands::{self, Delivery, Host, OnFailure};
use mlkiln_plan::{BuildFile, LockMode, Planner, Problem};

use crate::cli::Global;
use crate::console;
use crate::execution::Execution;
use crate::exit::{self, Shown};
use crate::grammar::GRAMMAR;
use crate::project::Project;
use crate::summary::summarise;

/// One use of a command, with the options that all kinds share.
pub struct Invocation<'a> {
    global: &'a Global,
    execution: Execution,
    pub began: Instant,
    /// What `--report` tells of.
    pub built: RefCell<Built>,
}

/// A project that a kind works on.
pub struct LentProject<'a> {
    invocation: &'a Invocation<'a>,
    project: Project,
}

impl<'a> Invocation<'a> {
    pub fn new(global: &'a Global, execution: Execution) -> Self {
        Self { global, execution, began: Instant::now(), built: RefCell::default() }
    }

    /// Opens the Build.toml that the command line points to.
    pub fn open_project(&self) -> Result<LentProject<'_>> {
        Ok(LentProject { invocation: self, project: Project::open(self.global)? })
    }
}

impl Host for Invocation<'_> {
    fn folder(&self) -> Result<PathBuf> {
        if !self.global.overrides.is_empty() {
            let problem = Problem::new("--set changes a Build.toml, and none is read");
            bail!(problem.help("use the key's flag"));
        }
        let folder = self.global.directory.as_deref().unwrap_or(Path::new("."));
        let problem =
            |error| Problem::new(format_args!("cannot enter {}: {error}", folder.display()));
        Ok(folder.canonicalize().map_err(problem)?)
    }

    fn open(&self, text: &str) -> Result<Box<dyn commands::Project + '_>> {
        let file = BuildFile::from_text(&self.folder()?, "the command line", text, GRAMMAR)?;
        let project = Project::new(self.global, file, LockMode::InMemory)?;
        Ok(Box::new(LentProject { invocation: self, project }))
    }

    fn open_build_file(&self) -> Result<Box<dyn commands::Project + '_>> {
        Ok(Box::new(self.open_project()?))
    }

    fn answer(&self, line: &dyn Display) {
        console::answer(line);
    }

    fn finished(&self, verb: &str, subject: &str) {
        let time = console::seconds(self.began.elapsed().as_secs_f32());
        status(verb, format_args!("{subject} in {time}"));
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        exit::describe(error)
    }
}

impl commands::Project for LentProject<'_> {
    fn planner(&self) -> &Planner {
        &self.project.planner
    }

    fn plan(&mut self, target: usize) -> Result<()> {
        // The report lists the target as not built, unless `conclude` says otherwise.
        let name = self.project.name_of(target).to_owned();
        self.invocation.built.borrow_mut().targets.insert(name, TargetReport::default());
        self.project.plan_all(&[target])?;
        self.project.planner.lock().save()
    }

    fn build(&mut self, targets: &[String]) -> Result<Vec<Visit>> {
        let Invocation { execution, began, .. } = self.invocation;
        let mut built = Built::default();
        execution.build(&mut self.project, targets, *began, &mut built)?;
        Ok(built.visits)
    }

    fn run(&self, goals: &[NodeRef], on_failure: OnFailure) -> Result<Outcome> {
        let mut execution = self.invocation.execution.clone();
        execution.keep_going |= on_failure.keep_going;
        execution.keep_failed |= on_failure.keep_folder;
        execution.run(&self.project, goals)
    }

    fn reach(&self, goal: NodeRef) -> Result<Arc<Record>> {
        let mut outcome = self.run(&[goal], OnFailure::default())?;
        check_interrupt()?;
        Ok(outcome.reached.remove(&goal).ok_or(Shown(exit::FAILED))?)
    }

    fn conclude(&self, delivery: Delivery) -> Result<()> {
        let Delivery { target, is_complete, outputs, visits } = delivery;
        let mut built = self.invocation.built.borrow_mut();
        let report = built.targets.entry(self.project.name_of(target).to_owned()).or_default();
        report.ok = is_complete;
        report.outputs = outputs;
        built.visits = visits;
        let Project { planner, .. } = &self.project;
        built.explain_failures(planner);
        check_interrupt()?;
        Budgets::read(None)?.after_build(planner.store(), planner.file(), &built.visits);
        summarise(&built, self.invocation.began)
    }
}

impl Drop for LentProject<'_> {
    fn drop(&mut self) {
        self.project.remember_digests();
    }
}
