//! A comparison with a git revision, for the terminal and for a CI job's page.

use std::collections::BTreeSet;

use mlkiln_cache::Digest;
use mlkiln_driver::base::{BuiltFile, Change, Comparison, Results, TargetChange, Verdict};
use mlkiln_plan::figures::FIELDS;

use crate::console::{count, plain_value};
use crate::job_page::figure;
use crate::markdown::inline_text;

/// How many differences of each sort are shown for one target.
const SHOWN: usize = 12;
/// How many targets a page tells of, and at how many bytes it ends. GitHub refuses 1 MiB.
const MAX_TARGETS: usize = 100;
const MAX_PAGE: usize = 400 << 10;

/// The comparison as lines for the terminal.
pub fn plain(comparison: &Comparison) -> String {
    let mut lines = vec![heading(comparison)];
    lines.extend(comparison.sections.iter().map(|change| format!("    {}", both(change))));
    for (name, target) in &comparison.targets {
        lines.push(format!("{:>8}  {name}", verdict(target)));
        let figures = figures(target).into_iter().map(|[what, a, b]| format!("{what}: {a} -> {b}"));
        lines.extend(
            causes(target).into_iter().chain(figures).map(|it| format!("            {it}")),
        );
    }
    lines.iter().map(|line| line.replace(char::is_control, " ")).collect::<Vec<_>>().join("\n")
}

/// The comparison in Markdown, with the outputs and figures of both sides.
pub fn markdown(comparison: &Comparison) -> String {
    let list = |items: Vec<String>| -> String {
        items.iter().map(|item| format!("- {}\n", inline_text(item))).collect::<String>() + "\n"
    };
    let mut page = format!("### {}\n\n", inline_text(&heading(comparison)));
    page += &list(comparison.sections.iter().map(both).collect());
    for (shown, (name, target)) in comparison.targets.iter().enumerate() {
        if shown == MAX_TARGETS || page.len() > MAX_PAGE {
            let left = comparison.targets.len() - shown;
            return page + &format!("And {left} more; `mlkiln plan --base` shows all.\n\n");
        }
        page += &format!("**{}**: {}\n\n", inline_text(name), verdict(target));
        page += &list(causes(target));
        let rows = [figures(target), outputs(target)].concat();
        if !rows.is_empty() {
            page += "| | Base | This build |\n|---|---|---|\n";
            page.extend(
                rows.iter().map(|[it, a, b]| format!("| {} | {a} | {b} |\n", inline_text(it))),
            );
            page += "\n";
        }
    }
    page
}

fn heading(comparison: &Comparison) -> String {
    let Comparison { revision, commit, targets, unchanged, .. } = comparison;
    let reached = match targets.len() {
        0 => "no target differs".to_owned(),
        1 => format!("1 target differs, {unchanged} the same"),
        number => format!("{} differ, {unchanged} the same", count(number, "target")),
    };
    format!("Against {revision} ({commit:.12}): {reached}")
}

fn verdict(target: &TargetChange) -> &'static str {
    match target.status {
        Verdict::Added => "added",
        Verdict::Removed => "removed",
        Verdict::Changed => "changed",
    }
}

/// A line for each thing that reaches a target.
fn causes(target: &TargetChange) -> Vec<String> {
    let input = |change: &Change| format!("input {}", both(change));
    let sorts: [Vec<_>; 3] = [
        target.settings.iter().map(both).collect(),
        target.inputs.iter().map(input).collect(),
        target.through.iter().map(|name| format!("reads {name}")).collect(),
    ];
    let mut lines = Vec::new();
    for sort in sorts {
        let more = sort.len().saturating_sub(SHOWN);
        lines.extend(sort.into_iter().take(SHOWN));
        lines.extend((more > 0).then(|| format!("and {more} more")));
    }
    lines.extend(target.error.iter().map(|error| format!("cannot be planned: {error}")));
    lines
        .extend((target.same_outputs == Some(true)).then(|| "the outputs are the same".to_owned()));
    lines
}

/// A change with both values. A digest is cut short.
fn both(change: &Change) -> String {
    let [base, head] = [&change.base, &change.head].map(|value| {
        let text = plain_value(value.as_ref());
        text.parse::<Digest>().map_or(text, |digest| digest.short())
    });
    format!("{}: {base} -> {head}", change.name)
}

/// A row for each figure that either side has.
fn figures(target: &TargetChange) -> Vec<[String; 3]> {
    let row = |field| {
        let sides = [&target.base, &target.head].map(|side| figure(&side.figures, field));
        sides.iter().any(Option::is_some).then(|| {
            let [base, head] = sides.map(|side| side.unwrap_or_else(|| "?".to_owned()));
            [field.name.to_owned(), base, head]
        })
    };
    FIELDS.iter().filter_map(row).collect()
}

/// A row for each output that either side has, the largest first.
fn outputs(target: &TargetChange) -> Vec<[String; 3]> {
    let files =
        || [&target.base, &target.head].into_iter().flat_map(|it| it.outputs.iter().flatten());
    let mut by_size: Vec<_> = files().collect();
    by_size.sort_by_key(|(_, file)| std::cmp::Reverse(file.size));
    let mut seen = BTreeSet::new();
    by_size.retain(|(path, _)| seen.insert(*path));
    let row = |(path, _): &(&mlkiln_cache::TreePath, _)| {
        let cell =
            |side: &Results, exists: bool| match side.outputs.as_ref().map(|all| all.get(*path)) {
                Some(Some(BuiltFile { size, blake3: Some(digest) })) => {
                    format!("{size} bytes, `{digest}`")
                }
                Some(Some(BuiltFile { size, blake3: None })) => format!("{size} bytes"),
                None if exists => "in no cache".to_owned(),
                _ => "none".to_owned(),
            };
        let base = cell(&target.base, target.status != Verdict::Added);
        [path.to_string(), base, cell(&target.head, target.status != Verdict::Removed)]
    };
    by_size.iter().take(2 * SHOWN).map(row).collect()
}
