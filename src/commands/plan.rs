//! `mlkiln plan`.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::Args;
use mlkiln_driver::base::Base;
use mlkiln_driver::delivery::State;
use mlkiln_driver::project::Narrowing;
use mlkiln_driver::status::states_of;
use mlkiln_driver::survey::{Survey, is_due, survey};
use mlkiln_graph::{Reason, Status, Visit, critical_path};
use serde_json::json;

use crate::base_text;
use crate::cli::Global;
use crate::console::{answer, answer_json, count, seconds};
use crate::execution::jobs_or_default;
use crate::fold::{fold, without_layer};
use crate::grammar::GRAMMAR;
use crate::project::Project;
use crate::report::{NodeReport, rounded};
use crate::survey::note_unknown_pieces;

#[derive(Args)]
pub struct Arguments {
    /// What to plan, as for `build` [default: all targets]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Leave out this target or pattern
    #[arg(long, value_name = "TARGET")]
    exclude: Vec<String>,
    /// Show instead the settings and inputs that differ from this git revision, and the targets
    /// that they reach
    #[arg(long, value_name = "REV")]
    base: Option<String>,
    /// The job count to estimate for [default: the number of processors]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Plan as for `build --no-link`
    #[arg(long)]
    no_link: bool,
    /// Print JSON, with every node
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let narrowing = Narrowing { no_link: arguments.no_link, exclude: arguments.exclude.clone() };
    let mut project = Project::open_with(global, &narrowing)?;
    if let Some(name) = &arguments.base {
        let base = Base::find(project.planner.root(), name)?;
        let comparison = base.compare(&mut project, GRAMMAR, &arguments.targets)?;
        if arguments.json {
            return answer_json(&comparison);
        }
        answer(base_text::plain(&comparison));
        return Ok(());
    }
    let Survey { visits, unknown_pieces, requests } = survey(&mut project, &arguments.targets)?;
    let states = states_of(&project, &requests, &visits);
    let deliveries: Vec<_> =
        requests.iter().zip(states).filter(|(_, state)| *state != State::Current).collect();
    note_unknown_pieces(&unknown_pieces);
    let jobs = jobs_or_default(arguments.jobs);
    let work: f32 = visits.iter().map(|visit| visit.seconds).sum();
    let chain: f32 = critical_path(&visits).iter().map(|visit| visit.seconds).sum();
    let estimate = chain.max(work / jobs as f32).max(0.0);
    let mut due: Vec<_> = visits.iter().filter(|visit| is_due(visit)).collect();
    due.sort_by_key(|visit| (visit.status == Status::MayRun, !visit.incidental));
    let untimed = due.iter().filter(|visit| project.history.cost(&visit.id).is_none()).count();
    let with = |status| visits.iter().filter(|visit| visit.status == status).count();
    let would = with(Status::WouldRun);
    let may = with(Status::MayRun);
    let cached = visits.len() - due.len();
    if arguments.json {
        return answer_json(&json!({
            "would_run": would,
            "may_run": may,
            "cached": cached,
            "would_deliver": deliveries.len(),
            "deliveries": deliveries.iter().map(|((it, _), _)| &it.name).collect::<Vec<_>>(),
            "estimated_seconds": rounded(estimate),
            "without_history": untimed,
            "unknown_pieces": unknown_pieces,
            "nodes": visits.iter().map(NodeReport::of).collect::<Vec<_>>(),
        }));
    }
    if due.is_empty() && deliveries.is_empty() {
        answer(format_args!("nothing to run: {} cached", count(cached, "node")));
        return Ok(());
    }
    let likeness = |visit: &&Visit| {
        (visit.status == Status::MayRun, without_layer(&visit.id, &Reason::summary(&visit.reasons)))
    };
    for group in fold(due.iter().map(|visit| (&visit.id, *visit)), likeness) {
        let first = group.items[0];
        let verb = if first.status == Status::WouldRun { "would run" } else { "may run" };
        let why = if group.items.len() > 1 {
            without_layer(&first.id, &Reason::summary(&first.reasons))
        } else {
            Reason::summary(&first.reasons)
        };
        answer(format_args!("{verb:>9}  {}: {why}", group.label));
    }
    // A target with a node to run has its lines above.
    for ((request, _), state) in deliveries.iter().filter(|((_, result), _)| result.is_some()) {
        let why = if let State::Stale(reason) = state { reason } else { "it is not in out/" };
        answer(format_args!("would deliver  {}: {why}", request.name));
    }
    let to_deliver = format!("{} to deliver", count(deliveries.len(), "target"));
    if due.is_empty() {
        answer(format_args!("{to_deliver}; {} cached", count(cached, "node")));
        return Ok(());
    }
    let basis = match untimed {
        0 => "from earlier runs".to_owned(),
        _ => format!("a guess: {} never timed here", count(untimed, "node")),
    };
    let time = seconds(estimate);
    let jobs = count(jobs, "job");
    answer(format_args!(
        "{would} would run, {may} may run, {cached} cached; about {time} with {jobs} ({basis}); {to_deliver}"
    ));
    Ok(())
}
