//! One build: from planned targets to delivered outputs.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use mlkiln_cache::{Size, Tree};
use mlkiln_exec::{Runner, check_interrupt};
use mlkiln_graph::{NodeRef, Options, Outcome, Status, Visit};
use mlkiln_plan::{OUT, Problem, parse_duration};
use rayon::prelude::*;

use crate::budget;
use crate::deliver::Deliveries;
use crate::exit::{self, Shown};
use crate::manifest::Ingredients;
use crate::progress::Progress;
use crate::project::Project;
use crate::report::TargetReport;
use crate::request::{Request, remove_stale_pieces};
use crate::resources::available_memory;
use crate::summary::summarise;

/// The folder in `out/` for what `--keep-failed` keeps. No target's name starts with a dot.
pub const FAILED: &str = ".failed";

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

/// What a build has done so far. It is filled in also when the build fails.
#[derive(Default)]
pub struct Built {
    pub targets: BTreeMap<String, TargetReport>,
    pub visits: Vec<Visit>,
    pub traffic: Option<mlkiln_remote::Traffic>,
}

/// The job count for `-j`.
pub fn jobs_or_default(jobs: Option<NonZeroUsize>) -> usize {
    jobs.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get)
}

impl Execution {
    /// Runs `goals` with progress on the terminal, and notes the build in the project's history.
    pub fn run(&self, project: &Project, goals: &[NodeRef]) -> Result<Outcome> {
        let outcome = self.run_without_waiting(project, goals)?;
        project.remotes.finish().map(|()| outcome)
    }

    /// The same, but uploads may still be under way.
    fn run_without_waiting(&self, project: &Project, goals: &[NodeRef]) -> Result<Outcome> {
        let mut runner = Runner::new(project.store().clone());
        runner.executor = project.remotes.executor();
        runner.sandbox = self.sandbox;
        if self.sandbox {
            mlkiln_exec::sandbox_available().map_err(|error| {
                Problem::new(format_args!("{error:#}")).help("leave out --sandbox")
            })?;
        }
        let targets = project.planner.file().targets().iter();
        let timeouts =
            targets.filter_map(|target| Some((target.settings.duration("timeout")?, target)));
        let progress = Progress::new(project.store());
        let options = Options {
            observer: &progress,
            jobs: jobs_or_default(self.jobs),
            memory: self.memory.map_or_else(available_memory, |size| size.0),
            keep_going: self.keep_going,
            timeouts: timeouts
                .map(|(timeout, target)| (target.name().to_owned(), timeout))
                .collect(),
            timeout: self.timeout,
            keep_failed_in: self.keep_failed.then(|| project.planner.root().join(OUT).join(FAILED)),
            ..Options::new(&runner, &project.history)
        };
        let outcome = mlkiln_graph::build(project.planner.graph(), goals, &options);
        if let Err(error) = project.history.save(project.store(), &outcome.visits) {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
        Ok(outcome)
    }

    /// Builds and delivers what `words` name: targets, pieces or nodes; all targets if none.
    pub fn build(
        &self,
        project: &mut Project,
        words: &[String],
        began: Instant,
        built: &mut Built,
    ) -> Result<()> {
        let budget = budget::chosen(Some(project.planner.file()))?;
        let requests = self.plan(project, words, built)?;
        crate::room::ensure_room(project, &requests)?;
        let deliveries = Arc::new(Deliveries::load(project.store(), &project.state));
        let out = project.planner.root().join(OUT);
        let goal = |request: &Request| {
            let (name, folder, root) =
                (request.folder.clone(), out.join(&request.folder), request.root);
            let deliveries = deliveries.clone();
            project.planner.graph().goal(
                format!("{}:deliver", request.name),
                root,
                move |finished| deliveries.deliver(&name, &folder, &finished.record(root)?.outputs),
            )
        };
        let goals: Vec<_> = requests.iter().map(goal).collect();
        let outcome = self.run_without_waiting(project, &goals)?;
        let described = describe(project, &deliveries, &out, &requests, &goals, &outcome, built);
        built.visits = outcome.visits;
        let described =
            described.and_then(|()| remove_stale_pieces(&out, &deliveries, &requests, built));
        if let Err(error) = deliveries.save() {
            mlkiln_exec::detail("Ignoring", format_args!("{error:#}"));
        }
        check_interrupt()?;
        project.remember_digests();
        let uploaded = project.remotes.finish();
        built.traffic = project.remotes.traffic();
        // A failed node has told of a required remote's fault already.
        let failed = built.visits.iter().any(|visit| visit.status == Status::Failed);
        described.and(if failed { Ok(()) } else { uploaded })?;
        if built.visits.iter().any(|visit| matches!(visit.status, Status::Ran | Status::Downloaded))
            && let Err(error) = budget::enforce(project.store(), budget)
        {
            mlkiln_exec::warn(format_args!("cannot clean up the cache: {error:#}"));
        }
        summarise(built, began)
    }

    fn plan(
        &self,
        project: &mut Project,
        words: &[String],
        built: &mut Built,
    ) -> Result<Vec<Request>> {
        let targets = Request::targets(project, words)?;
        let failures = project.planner.plan(&targets)?;
        check_interrupt()?;
        let (mut status, mut shown) = (0, Vec::new());
        for (target, error) in failures {
            let (name, cause) = (project.name_of(target), exit::describe(&error));
            // Variants of one table tend to fail alike.
            if !shown.contains(&cause) && shown.len() < 20 {
                status = status.max(exit::show(&error.context(format!("cannot build `{name}`"))));
                shown.push(cause.clone());
            }
            built.targets.insert(
                name.to_owned(),
                TargetReport { error: Some(cause), ..TargetReport::default() },
            );
        }
        if status == exit::WRONG_INPUT || (status != 0 && !self.keep_going) {
            for &target in &targets {
                built.targets.entry(project.name_of(target).to_owned()).or_default();
            }
            bail!(Shown(status));
        }
        project.planner.lock().save()?;
        Request::all(project, words)
    }
}

/// Notes each request's outputs, and writes its manifest.
fn describe(
    project: &Project,
    deliveries: &Deliveries,
    out: &Path,
    requests: &[Request],
    goals: &[NodeRef],
    outcome: &Outcome,
    built: &mut Built,
) -> Result<()> {
    let mut by_target = HashMap::<_, Vec<_>>::with_capacity(requests.len());
    for visit in outcome.visits.iter().filter(|visit| !visit.incidental) {
        by_target.entry(visit.id.target()).or_default().push(visit);
    }
    let describe_one = |(request, goal): (&Request, &NodeRef)| {
        let Some(tree) = outcome.reached.get(goal).map(|record| &record.outputs) else {
            return Ok((request.name.clone(), TargetReport::default()));
        };
        let plan = project.planner.plan_of(request.target);
        if let Some(plan) = plan {
            let target = &project.planner.file().targets()[request.target];
            let visits = by_target.get(target.name()).map_or(&[][..], Vec::as_slice);
            let ingredients = Ingredients { target, plan, visits, tree };
            let folder = out.join(&request.folder);
            deliveries.describe(&request.folder, &folder, ingredients.fingerprint(), |d| {
                ingredients.text(d)
            })?;
        }
        let main = plan.and_then(|plan| plan.promised.as_ref()?.first());
        let outputs = output_paths(&request.folder, tree, main.map(|path| path.as_str()));
        Ok((request.name.clone(), TargetReport { ok: true, outputs, error: None }))
    };
    let reports: Result<Vec<_>> =
        requests.par_iter().zip(goals).with_min_len(256).map(describe_one).collect();
    built.targets.extend(reports?);
    Ok(())
}

fn output_paths(folder: &str, tree: &Tree, main: Option<&str>) -> Vec<String> {
    let mut paths: Vec<_> = tree.keys().collect();
    paths.sort_by_key(|path| !main.is_some_and(|main| path.is_within(main)));
    paths.into_iter().map(|path| format!("{OUT}/{folder}/{path}")).collect()
}
