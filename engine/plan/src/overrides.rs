//! `--set KEY=VALUE`: a setting from the command line, over all that the files say.

use std::sync::Arc;

use crate::names::is_in_family;
use crate::problem::{Problem, Problems};
use crate::setting::{self, COMMON_KEYS, Setting};
use crate::settings::Settings;
use crate::span::{Document, Span};
use crate::target::Target;
use crate::value::{Data, Entry, Value, set};

/// Applies `[[KIND.]TARGET.]KEY=VALUE` or `SECTION.KEY=VALUE`. Without a target it goes to all
/// that have the key. The value is TOML, or else a string. A path in it starts from `folder`.
pub(crate) fn apply(
    assignment: &str,
    folder: &str,
    targets: &mut [Target],
    sections: &mut [Settings],
    problems: &mut Problems,
) -> Result<(), Problem> {
    let folder = folder.to_owned();
    let document = Arc::new(Document { folder, ..Document::new("--set", assignment) });
    let whole = Span::new(&document, 0..assignment.len());
    let Some((left, right)) = assignment.split_once('=') else {
        return Err(
            Problem::at(&whole, "--set takes KEY=VALUE").help("for example: --set seq_length=512")
        );
    };
    let text = Value {
        data: Data::Text(right.trim().to_owned()),
        span: Span::new(&document, left.len() + 1..assignment.len()),
    };
    let values = [document.parse_value(left.len() + 1).unwrap_or(text.clone()), text];
    let span = Span::new(&document, 0..left.len());
    let left = left.trim();

    let mut applied = false;
    for section in sections {
        if let Some(key) = left.strip_prefix(&format!("{}.", section.name)) {
            assign(section, &[section.keys], key, &span, &values, problems);
            applied = true;
        }
    }
    // `cache.max_size` is the section's, though a task has a key `cache` too.
    let is_a_sections = applied;
    for target in targets.iter_mut() {
        let key = key_for(target, left).filter(|key| !(is_a_sections && *key == left));
        let Some(key) = key else { continue };
        if target.axes.iter().any(|axis| axis == key) {
            let problem = Problem::at(
                &span,
                format_args!("`{key}` is part of the name of `{}`", target.name()),
            );
            return Err(
                problem.help("choose among a matrix's targets by name, or write TARGET.KEY=VALUE")
            );
        }
        assign(
            &mut target.settings,
            &[target.kind.keys, COMMON_KEYS],
            key,
            &span,
            &values,
            problems,
        );
        applied = true;
    }
    if applied {
        return Ok(());
    }
    let (scope, name) = left.rsplit_once('.').unwrap_or(("", left));
    if !scope.is_empty() {
        let Some(target) = targets.iter().find(|target| is_in_scope(target, scope)) else {
            let problem = Problem::at(&span, format_args!("there is no target `{scope}`"));
            return Err(problem.suggest(scope, targets.iter().map(Target::name)));
        };
        let kind = target.kind;
        let target = target.name();
        let message = format!("`{target}` is a [{}], which has no key `{name}`", kind.name);
        let offered = kind.keys.iter().chain(COMMON_KEYS).filter(|key| key.is_offered());
        return Err(Problem::at(&span, message).suggest(name, offered.map(|key| key.name)));
    }
    let mut known: Vec<_> = targets
        .iter()
        .flat_map(|t| t.kind.keys)
        .filter(|k| k.is_offered())
        .map(|k| k.name)
        .collect();
    known.sort_unstable();
    known.dedup();
    Err(Problem::at(&span, format_args!("no target has the key `{name}`")).suggest(name, known))
}

/// Turns the flag `key` off in every target that has it.
pub(crate) fn turn_off(targets: &mut [Target], key: &str) {
    for target in targets.iter_mut().filter(|target| has_key(target, key)) {
        if let Some(span) = target.settings.span.clone() {
            let path = [(key.to_owned(), span.clone())];
            set(&mut target.settings.entries, &path, Value { data: Data::Flag(false), span });
        }
    }
}

/// The part of `left` that is a key of `target`, if the rest addresses it.
fn key_for<'a>(target: &Target, left: &'a str) -> Option<&'a str> {
    let scoped = left.rmatch_indices('.').map(|(at, _)| (&left[..at], &left[at + 1..]));
    let keys = scoped.filter(|(scope, _)| is_in_scope(target, scope)).map(|(_, key)| key);
    keys.chain([left]).find(|key| key.split('.').next().is_some_and(|key| has_key(target, key)))
}

/// Whether `scope` is the target's kind, its name or its family, the last two with or without `KIND.`.
fn is_in_scope(target: &Target, scope: &str) -> bool {
    let in_kind = scope.strip_prefix(target.kind.name).and_then(|rest| rest.strip_prefix('.'));
    scope == target.kind.name
        || [Some(scope), in_kind].into_iter().flatten().any(|s| is_in_family(target.name(), s))
}

fn has_key(target: &Target, name: &str) -> bool {
    target.kind.keys.iter().chain(COMMON_KEYS).any(|key| key.name == name)
}

/// Sets `key` to the first of `values` that it accepts.
fn assign(
    settings: &mut Settings,
    keys: &[&'static [Setting]],
    key: &str,
    span: &Span,
    values: &[Value; 2],
    problems: &mut Problems,
) {
    let path: Vec<_> = key.splitn(2, '.').map(|name| (name.to_owned(), span.clone())).collect();
    let with = |value: &Value| -> Result<Vec<Entry>, Problems> {
        let mut entries = settings.entries.clone();
        let mut found = Problems::default();
        set(&mut entries, &path, value.clone());
        setting::check_all(keys, &mut entries, &mut found);
        found.into_result().map(|()| entries)
    };
    match with(&values[0]).or_else(|first| with(&values[1]).map_err(|_| first)) {
        Ok(entries) => settings.entries = entries,
        Err(found) => found.0.into_iter().for_each(|problem| problems.push(problem)),
    }
}
