//! The flags of every command that builds, and a build as the terminal shows it.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_cache::Size;
use mlkiln_driver::build::Built;
use mlkiln_driver::build::TargetReport;
use mlkiln_driver::project::Project;
use mlkiln_driver::request::Request;
use mlkiln_driver::resources::available_memory;
use mlkiln_exec::check_interrupt;
use mlkiln_graph::{NodeRef, Outcome};
use mlkiln_plan::parse_duration;

use crate::exit::{self, Shown};
use crate::progress::Progress;
use crate::summary::summarise;

/// How many different reasons are shown for targets that cannot be planned.
const SHOWN_CAUSES: usize = 20;

/// How nodes are run, for every command that builds.
#[derive(Args, Clone, Default)]
pub struct Execution {
    /// How many nodes may run at once [default: the number of processors]
    #[arg(short, long, value_name = "N")]
    pub jobs: Option<NonZeroUsize>,
    /// After a failure, go on with all that does not depend on it
    #[arg(short, long)]
    pub keep_going: bool,
    /// How much memory nodes may be expected to take together [default: what is available]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// Kill a node's commands after this long (90s, 10m), unless its target has a `timeout`
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Let commands read only their inputs, their tools and the system's folders
    #[arg(long)]
    pub sandbox: bool,
    /// Keep the folder of a failed command in out/.failed, with a script that repeats it
    #[arg(long)]
    pub keep_failed: bool,
}

/// The job count for `-j`.
pub fn jobs_or_default(jobs: Option<NonZeroUsize>) -> usize {
    jobs.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
}

impl Execution {
    /// These flags for the driver, which is to tell `progress` what happens.
    pub fn with<'a>(&self, progress: &'a Progress) -> mlkiln_driver::execution::Execution<'a> {
        mlkiln_driver::execution::Execution {
            observer: progress,
            jobs: jobs_or_default(self.jobs),
            memory: self.memory.map_or_else(available_memory, |size| size.0),
            keep_going: self.keep_going,
            timeout: self.timeout,
            sandbox: self.sandbox,
            keep_failed: self.keep_failed,
        }
    }

    /// Runs `goals` with progress on the terminal, and waits for their uploads.
    pub fn run(&self, project: &Project, goals: &[NodeRef]) -> Result<Outcome> {
        let outcome = self.with(&Progress::new(project.store())).run(project, goals)?;
        project.remotes.finish().map(|()| outcome)
    }

    /// Builds and delivers what `words` name: targets, pieces or nodes; all targets if none.
    pub fn build(
        &self,
        project: &mut Project,
        words: &[String],
        began: Instant,
        built: &mut Built,
    ) -> Result<()> {
        self.plan(project, words, built)?;
        let progress = Progress::new(project.store());
        mlkiln_driver::build::build(project, &self.with(&progress), words, built)?;
        drop(progress);
        summarise(built, began)
    }

    /// Plans the targets in `words`, and shows why some cannot be. Fails unless the build is to go
    /// on without those.
    fn plan(&self, project: &mut Project, words: &[String], built: &mut Built) -> Result<()> {
        let targets = Request::targets(project, words)?;
        let failures = project.planner.plan(&targets)?;
        check_interrupt()?;
        let mut status = 0;
        let mut shown = Vec::new();
        for (target, error) in failures {
            let name = project.name_of(target);
            let cause = exit::describe(&error);
            // Variants of one table tend to fail alike.
            if !shown.contains(&cause) && shown.len() < SHOWN_CAUSES {
                status = status.max(exit::show(&error.context(format!("cannot build `{name}`"))));
                shown.push(cause.clone());
            }
            let report = TargetReport { error: Some(cause), ..TargetReport::default() };
            built.targets.insert(name.to_owned(), report);
        }
        if status == exit::WRONG_INPUT || (status != 0 && !self.keep_going) {
            for &target in &targets {
                built.targets.entry(project.name_of(target).to_owned()).or_default();
            }
            bail!(Shown(status));
        }
        Ok(())
    }
}
