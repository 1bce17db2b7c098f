//! Removing faulty pieces from the cache, with all that may have caused the fault or may share it.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use mlkiln_exec::{check_interrupt, status};
use mlkiln_graph::{NodeRef, Visit};
use mlkiln_plan::commands::{OnFailure, Project};
use mlkiln_tpu::Compiler;
use mlkiln_tpu::verify::Subject;

use super::choice::Chosen;

/// Evicts the bmodels of `faulty`, their templates and packed weights, the other pieces of their
/// targets that were linked from those, and the kernels that the checks used. `built` are the visits
/// of the targets' build, and `checked` those of the checks. Returns the ids of the nodes that were evicted.
pub fn evict(
    project: &dyn Project,
    faulty: &[&Chosen],
    built: &[Visit],
    checked: &[Visit],
) -> Result<Vec<String>> {
    let planner = project.planner();
    let compiler = Compiler::of(planner)?;
    let graph = planner.graph();
    let targets: BTreeSet<_> = faulty.iter().map(|piece| &piece.target).collect();
    let subjects: Vec<_> = targets.iter().flat_map(|target| compiler.subjects(target)).collect();

    // A build does not look at the template and the weights of a piece that it finds in the cache.
    let goals_of = |subject: &Subject| -> Vec<NodeRef> {
        let sources = subject.linked_from().into_iter().flatten();
        sources.map(|source| graph.goal(subject.id(), source, |_| Ok(()))).collect()
    };
    let goals: Vec<_> = subjects.iter().map(goals_of).collect();
    let outcome =
        project.run(&goals.concat(), OnFailure { keep_going: true, keep_folder: false })?;
    check_interrupt()?;
    let sources_of = |goals: &[NodeRef]| -> HashSet<_> {
        goals.iter().filter_map(|goal| Some(outcome.reached.get(goal)?.digest())).collect()
    };

    let mut pieces: HashSet<_> = faulty.iter().map(|piece| piece.subject.id()).collect();
    let all = || subjects.iter().zip(&goals);
    let of_faulty = all().filter(|(subject, _)| pieces.contains(&subject.id()));
    let suspects: HashSet<_> = of_faulty.flat_map(|(_, goals)| sources_of(goals)).collect();
    let linked_alike = all().filter(|(_, goals)| !sources_of(goals).is_disjoint(&suspects));
    pieces.extend(linked_alike.map(|(subject, _)| subject.id()));

    let is_suspect = |visit: &&Visit| {
        visit.record.as_ref().is_some_and(|record| suspects.contains(&record.digest()))
    };
    let bmodels = built.iter().filter(|visit| pieces.contains(visit.id.as_str()));
    let mut evicted = Vec::new();
    for visit in bmodels.chain(outcome.visits.iter().filter(is_suspect)) {
        if let Some(key) = visit.key()
            && planner.store().evict(key)?
        {
            status("Evicted", &visit.id);
            evicted.push(visit.id.to_string());
        }
    }
    let kernels = built.iter().chain(checked).filter(|visit| visit.id.step() == Some("kernel"));
    for key in kernels.filter_map(Visit::key) {
        planner.store().evict(key)?;
    }
    Ok(evicted)
}
