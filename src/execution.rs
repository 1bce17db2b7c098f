//! The flags of every command that builds, and a build as the terminal shows it.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_cache::Size;
use mlkiln_driver::build::{Built, TargetReport};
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

/// How many of the targets that fail for one reason are named.
const SHOWN_NAMES: usize = 5;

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
        let ended = self.plan(project, words, built).and_then(|status| {
            let progress = Progress::new(project.store());
            mlkiln_driver::build::build(project, &self.with(&progress), words, built)?;
            Ok(status)
        });
        built.explain_failures(&project.planner);
        let status_of_planning = ended?;
        let summarised = summarise(built, began);
        if status_of_planning == exit::WRONG_INPUT {
            bail!(Shown(status_of_planning));
        }
        summarised
    }

    /// Plans the targets in `words`, and shows why some cannot be. Fails unless the build is to go
    /// on without those; then it gives the exit status that they call for.
    fn plan(&self, project: &mut Project, words: &[String], built: &mut Built) -> Result<u8> {
        let targets = Request::targets(project, words)?;
        let failures = project.planner.plan(&targets)?;
        check_interrupt()?;
        // Variants of one table tend to fail alike, so each cause is shown once.
        let mut causes = Vec::<(String, anyhow::Error, Vec<&str>)>::new();
        for (target, error) in failures {
            let name = project.name_of(target);
            let cause = exit::describe(&error);
            if let Some((.., names)) = causes.iter_mut().find(|(known, ..)| *known == cause) {
                names.push(name);
            } else if causes.len() < SHOWN_CAUSES {
                causes.push((cause.clone(), error, vec![name]));
            }
            let report = TargetReport { error: Some(cause), ..TargetReport::default() };
            built.targets.insert(name.to_owned(), report);
        }
        let mut status = 0;
        for (_, error, names) in causes {
            let error = error.context(format!("cannot build {}", listed(&names)));
            status = status.max(exit::show(&error));
        }
        if status != 0 && !self.keep_going {
            for &target in &targets {
                built.targets.entry(project.name_of(target).to_owned()).or_default();
            }
            bail!(Shown(status));
        }
        Ok(status)
    }
}

/// The first few of `names` in backticks, and the number of the others.
fn listed(names: &[&str]) -> String {
    let (shown, others) = names.split_at(names.len().min(SHOWN_NAMES));
    let shown = format!("`{}`", shown.join("`, `"));
    if others.is_empty() { shown } else { format!("{shown} and {} more", others.len()) }
}
