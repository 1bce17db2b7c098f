//! The timings page.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Write};

use mlkiln_graph::{Reason, Status, Visit, critical_path};

use super::picture::{Shade, rows};
use super::savings::{saved_by_cache, saved_by_linking};
use crate::console::{count, seconds};
use crate::fold::natural_order;
use crate::html::{self, Escaped};

const STYLE: &str = include_str!("page.css");

/// Rows of the grid and of the critical path that a browser shows without strain.
const MAX_ROWS: usize = 500;

/// The page for a build that took `elapsed` seconds.
pub fn render(visits: &[Visit], elapsed: f32) -> Result<String, fmt::Error> {
    let mut path = critical_path(visits);
    path.retain(|visit| matches!(visit.status, Status::Ran | Status::Failed));
    let mut page = html::opening("Build timings", STYLE);
    summary(&mut page, visits, &path, elapsed)?;
    timeline(&mut page, visits, &path)?;
    grid(&mut page, visits)?;
    critical_path_table(&mut page, &path)?;
    Ok(page + "</html>\n")
}

fn summary(page: &mut String, visits: &[Visit], path: &[&Visit], elapsed: f32) -> fmt::Result {
    let total = |visits: &mut dyn Iterator<Item = &Visit>| {
        visits.fold(0.0, |sum, visit| sum + visit.seconds)
    };
    let figures = [
        ("elapsed", elapsed),
        ("work done", total(&mut rows(visits).into_iter().map(|(_, visit)| visit))),
        ("critical path", total(&mut path.iter().copied())),
        ("work saved by the cache", saved_by_cache(visits)),
        ("work saved by linking", saved_by_linking(visits)),
    ];
    page.push_str("<dl id=\"summary\">");
    for (name, time) in figures {
        write!(page, "<div><dt>{name}</dt><dd>{}</dd></div>", seconds(time))?;
    }
    page.push_str("</dl>\n<p id=\"legend\">");
    for shade in Shade::ALL {
        let number = visits.iter().filter(|visit| Shade::of(visit) == shade).count();
        if number > 0 {
            write!(page, "<span><i class=\"{0}\"></i>{number} {0}</span>", shade.name())?;
        }
    }
    writeln!(page, "<span><i class=\"critical\"></i>on the critical path</span></p>")
}

fn timeline(page: &mut String, visits: &[Visit], path: &[&Visit]) -> fmt::Result {
    page.push_str("<h2>Timeline</h2>\n");
    let mut workers = BTreeMap::<_, Vec<_>>::new();
    rows(visits)
        .into_iter()
        .for_each(|(row, visit)| workers.entry(row + 1).or_default().push(visit));
    let Some(end) =
        workers.values().flatten().map(|visit| visit.start + visit.seconds).reduce(f32::max)
    else {
        return writeln!(page, "<p>No node ran.</p>");
    };
    let percent = |time: f32| 100.0 * time / end.max(1e-6);
    let critical: HashSet<_> = path.iter().map(|visit| &visit.id).collect();
    page.push_str("<div id=\"timeline\">");
    for (worker, visits) in workers {
        write!(page, "<b>worker {worker}</b><div class=\"lane\">")?;
        for visit in visits {
            let left = percent(visit.start);
            let width = percent(visit.seconds);
            let mark = if critical.contains(&visit.id) { " critical" } else { "" };
            let short =
                visit.id.as_str().split_once('/').map_or(visit.id.as_str(), |(_, rest)| rest);
            write!(
                page,
                "<span class=\"{}{mark}\" style=\"left:{left:.3}%;width:{width:.3}%\" title=\"{}\">{}</span>",
                Shade::of(visit).name(),
                Escaped(tooltip(visit)),
                Escaped(if width >= 4.0 { short } else { "" }),
            )?;
        }
        page.push_str("</div>\n");
    }
    page.push_str("<b></b><div class=\"axis\">");
    (0..=4)
        .try_for_each(|tick| write!(page, "<span>{}</span>", seconds(end * tick as f32 / 4.0)))?;
    writeln!(page, "</div></div>")
}

/// A row per target and a column per piece. A piece has the colour of its last step.
fn grid(page: &mut String, visits: &[Visit]) -> fmt::Result {
    let mut targets = Vec::new();
    let mut pieces = Vec::new();
    let mut cells = HashMap::<_, Vec<&Visit>>::new();
    let mut seen_targets = HashSet::new();
    let mut seen_pieces = HashSet::new();
    for visit in visits.iter().filter(|visit| !visit.incidental) {
        let target = visit.id.target();
        let piece = visit.id.piece().or(visit.id.step()).unwrap_or("run");
        targets.extend(seen_targets.insert(target).then_some(target));
        pieces.extend(seen_pieces.insert(piece).then_some((visit.id.piece().is_none(), piece)));
        cells.entry((target, piece)).or_default().push(visit);
    }
    pieces.sort_by_cached_key(|&(is_step, piece)| {
        (is_step, piece.contains(char::is_numeric), natural_order(piece))
    });
    page.push_str(
        "<h2>Variants and pieces</h2>\n<div class=\"scroll\"><table id=\"grid\"><tr><td></td>",
    );
    pieces.iter().try_for_each(|(_, piece)| {
        write!(page, "<th scope=\"col\"><span>{}</span></th>", Escaped(piece))
    })?;
    for &target in targets.iter().take(MAX_ROWS) {
        write!(page, "</tr>\n<tr><th scope=\"row\">{}</th>", Escaped(target))?;
        for &(_, piece) in &pieces {
            let steps = cells.get(&(target, piece)).map_or(&[][..], Vec::as_slice);
            let failed = steps.iter().find(|visit| visit.status == Status::Failed);
            let last = failed
                .or(steps.iter().find(|visit| visit.id.step() == Some("bmodel")))
                .or(steps.last());
            let lines: Vec<_> = steps.iter().map(|visit| tooltip(visit)).collect();
            match last {
                Some(last) => write!(
                    page,
                    "<td class=\"{}\" title=\"{}\"></td>",
                    Shade::of(last).name(),
                    Escaped(lines.join("\n"))
                )?,
                None => page.push_str("<td></td>"),
            }
        }
    }
    page.push_str("</tr></table></div>\n");
    left_out(page, targets.len(), "more target")
}

fn critical_path_table(page: &mut String, path: &[&Visit]) -> fmt::Result {
    if path.is_empty() {
        return Ok(());
    }
    page.push_str("<h2>Critical path</h2>\n<table id=\"path\"><tr><th>node</th><th>start</th><th>time</th><th>why it ran</th></tr>\n");
    for visit in path.iter().take(MAX_ROWS) {
        let shade = Shade::of(visit).name();
        let id = Escaped(&visit.id);
        let why = Escaped(Reason::summary(&visit.reasons));
        let start = seconds(visit.start);
        let time = seconds(visit.seconds);
        writeln!(
            page,
            "<tr><td><i class=\"{shade}\"></i>{id}</td><td>{start}</td><td>{time}</td><td>{why}</td></tr>"
        )?;
    }
    page.push_str("</table>\n");
    left_out(page, path.len(), "more node")
}

/// Says how many of a table's `rows` were past the limit, if any.
fn left_out(page: &mut String, rows: usize, noun: &str) -> fmt::Result {
    if rows <= MAX_ROWS {
        Ok(())
    } else {
        writeln!(page, "<p>And {}.</p>", count(rows - MAX_ROWS, noun))
    }
}

fn tooltip(visit: &Visit) -> String {
    let head = format!("{}: {}", visit.id, Shade::of(visit).name());
    match visit.status {
        Status::Ran | Status::Failed => {
            format!("{head} in {} ({})", seconds(visit.seconds), Reason::summary(&visit.reasons))
        }
        _ => head,
    }
}
