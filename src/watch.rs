//! `mlkiln build --watch`.
//!
//! Only planning knows all that a build depends on: new files in a folder, included files, links,
//! and what a task was seen to read anywhere on the disk. So the watcher plans again and again, and
//! builds when the answer changes. Each build is a process of its own, as if started by hand.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mlkiln_cache::Digest;
use mlkiln_driver::delivery::State;
use mlkiln_driver::project::{Narrowing, ProjectOptions};
use mlkiln_driver::request::Request;
use mlkiln_driver::status::states_of;
use mlkiln_driver::survey::{Survey, survey};
use mlkiln_exec::{check_interrupt, status};
use mlkiln_graph::{Reason, Status, Visit};

use crate::cli::Global;
use crate::console;
use crate::project::Project;

/// The least time between two looks.
const SHORTEST_PAUSE: Duration = Duration::from_millis(300);
/// The pause is so many times as long as a look took, which bounds the watcher's share of a processor.
const PAUSE_FACTOR: u32 = 10;
/// The pause while the project cannot be planned, since that may ask the hub each time.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);
const INTERRUPT_POLL: Duration = Duration::from_millis(20);

/// What one look at the project found.
#[derive(PartialEq)]
struct Observation {
    /// The settings and the declared inputs, or else the mistake. No build changes this.
    declared: Result<Digest, String>,
    /// The keys of all nodes, and what their last runs read. A build makes more of them known.
    keys: Option<Digest>,
    /// Whether a build has work left, besides the nodes that run in every build.
    is_behind: bool,
}

/// Builds, and builds again after each change, until interrupted.
pub fn run(global: &Global, narrowing: &Narrowing, words: &[String]) -> Result<()> {
    mlkiln_plan::only_look();
    let look = || console::muted(|| observe(global, narrowing, words));
    let mut before = look();
    loop {
        let succeeded = build()?;
        let after = look();
        let mut pause = SHORTEST_PAUSE;
        // What was saved during the build is built at once.
        let is_overtaken = succeeded && after.is_behind && after != before;
        let mut latest = (is_overtaken || after.declared != before.declared).then(&look);
        if latest.is_none() {
            status("Watching", "for changes; Ctrl-C stops");
        }
        before = loop {
            if let Some(changed) = latest.take() {
                break changed;
            }
            sleep(pause)?;
            let began = Instant::now();
            let now = look();
            let least = if now.declared.is_ok() { SHORTEST_PAUSE } else { PAUSE_AFTER_ERROR };
            pause = least.max(began.elapsed() * PAUSE_FACTOR);
            // An edit in out/ is the user's to keep, and starts no build.
            latest = ((&now.declared, now.keys) != (&after.declared, after.keys)).then_some(now);
        };
    }
}

/// Runs this command line without `--watch`, and gives whether it succeeded. If not, it has said why.
fn build() -> Result<bool> {
    check_interrupt()?;
    let arguments = std::env::args_os().skip(1).filter(|argument| argument != "--watch");
    let started = Command::new(std::env::current_exe()?).args(arguments).spawn();
    let mut child = started.context("cannot start a build")?;
    let mut is_told = false;
    while child.try_wait()?.is_none() {
        // Ctrl-C reaches the build too, but a signal to this process alone does not. A second
        // signal would cut its tidying up short, so it first gets time to end.
        if check_interrupt().is_err() && !std::mem::replace(&mut is_told, true) {
            std::thread::sleep(SHORTEST_PAUSE);
            if child.try_wait()?.is_none() {
                // SAFETY: `kill` takes no pointer, and the id is that of a child not yet waited for.
                unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGINT) };
            }
        }
        std::thread::sleep(INTERRUPT_POLL);
    }
    check_interrupt()?;
    Ok(child.wait()?.success())
}

fn sleep(time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    while Instant::now() < end {
        check_interrupt()?;
        std::thread::sleep(INTERRUPT_POLL);
    }
    Ok(())
}

fn observe(global: &Global, narrowing: &Narrowing, words: &[String]) -> Observation {
    let mut options = ProjectOptions::from(global);
    options.remotes.off = true;
    let planned = Project::open_with(options, narrowing).and_then(|mut project| {
        project.plan_all(&Request::targets(&project, words)?)?;
        Ok(project)
    });
    let mut project = match planned {
        Ok(project) => project,
        Err(error) => {
            return Observation {
                declared: Err(format!("{error:#}")),
                keys: None,
                is_behind: false,
            };
        }
    };
    let file = project.planner.file();
    let settings = file.targets().iter().map(|target| &target.settings).chain(file.sections());
    let settings: Vec<_> = settings.map(|it| (it.name(), it.fingerprint())).collect();
    let mut sources = Vec::new();
    project
        .planner
        .graph()
        .for_each_source(|_, label, digest| sources.push((label.clone(), digest)));
    let declared = Ok(Digest::of_value("declared", &(settings, sources)));

    let Ok(Survey { visits, requests, .. }) = survey(&mut project, words) else {
        return Observation { declared, keys: None, is_behind: false };
    };
    let mut keys: Vec<_> = visits.iter().map(|visit| (&visit.id, &visit.keyed)).collect();
    keys.sort_by_key(|(id, keyed)| (*id, keyed.as_ref().map(|(key, _)| *key)));
    let always_runs = |reason: &Reason| matches!(reason, Reason::Uncached | Reason::NotReusable(_));
    let is_due = |it: &Visit| it.status == Status::WouldRun && !it.reasons.iter().any(always_runs);
    let mut folders = requests.iter().zip(states_of(&project, &requests, &visits));
    let is_behind = visits.iter().any(is_due)
        || folders.any(|((_, result), state)| result.is_some() && state != State::Current);
    Observation { declared, keys: Some(Digest::of_value("keys", &keys)), is_behind }
}
