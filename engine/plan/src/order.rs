//! The order in which targets are planned: each after those whose outputs it reads.
//!
//! The order cannot be worked out beforehand, because a link inside an input folder may lead to
//! another target, and is found only while its reader is being planned.

use std::collections::HashMap;

use crate::problem::Problem;
use crate::span::Span;

/// How many targets of a cycle are named.
const SHOWN: usize = 20;

/// A target whose outputs another one reads.
pub(crate) struct Dependency {
    pub(crate) target: usize,
    /// Where the path that leads to it is written.
    pub(crate) span: Option<Span>,
}

/// Calls `attempt` for `first` and for all that it depends on, dependencies first.
///
/// `attempt` either settles a target and gives nothing, or gives the unsettled targets that it
/// needs, and is called again once those are settled. `name_of` is for the message about a cycle.
pub(crate) fn depth_first<'a>(
    first: usize,
    name_of: impl Fn(usize) -> &'a str,
    mut attempt: impl FnMut(usize) -> anyhow::Result<Vec<Dependency>>,
) -> anyhow::Result<()> {
    // Each waits for the next, and holds the dependencies that it has yet to visit.
    let mut waiting: Vec<(usize, Vec<Dependency>)> = Vec::new();
    let mut depths = HashMap::new();
    let mut target = first;
    loop {
        let mut needed = attempt(target)?;
        if !needed.is_empty() {
            needed.reverse();
            depths.insert(target, waiting.len());
            waiting.push((target, needed));
        }
        let Some((reader, needed)) = waiting.last_mut() else { return Ok(()) };
        match needed.pop() {
            Some(next) => {
                if let Some(&depth) = depths.get(&next.target) {
                    let names = waiting[depth..].iter().map(|(target, _)| name_of(*target));
                    return Err(cycle(names.collect(), next.span.as_ref()).into());
                }
                target = next.target;
            }
            None => {
                target = *reader;
                depths.remove(&target);
                waiting.pop();
            }
        }
    }
}

fn cycle(mut names: Vec<&str>, closing: Option<&Span>) -> Problem {
    if names.len() > SHOWN {
        names.truncate(SHOWN);
        names.push("...");
    }
    let message = format!("these targets form a cycle: {} -> {}", names.join(" -> "), names[0]);
    closing
        .map_or(Problem::new(&message), |span| Problem::at(span, &message))
        .help("remove one of the inputs that join them")
}
