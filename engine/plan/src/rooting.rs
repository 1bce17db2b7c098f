//! Gives each path in a target's settings the spelling that it would have in the root's Build.toml.
//!
//! This happens once, when the files are read. So no kind needs to know which file a path came
//! from, and two paths are the same file if they are the same text.

use std::borrow::Cow;

use globset::Glob;

use crate::place::OUT;
use crate::problem::Problem;
use crate::setting::{Setting, Type};
use crate::value::{Data, Entry, Value};

/// What the name of a model or file starts with on Hugging Face, and on ModelScope.
pub const HUB_PREFIXES: [&str; 2] = ["hf:", "ms:"];

/// What follows the prefix, if `written` names something on a model hub.
pub fn strip_hub_prefix(written: &str) -> Option<&str> {
    HUB_PREFIXES.iter().find_map(|prefix| written.strip_prefix(prefix))
}

/// Whether `written` names something on a model hub, and so is no path.
pub fn is_on_hub(written: &str) -> bool {
    strip_hub_prefix(written).is_some()
}

/// The path `written` in the Build.toml of `folder`, as seen from the project's root.
pub fn from_root<'a>(folder: &str, written: &'a str) -> Cow<'a, str> {
    if let Some(below_root) = written.strip_prefix("//") {
        return unambiguous(below_root.trim_start_matches('/').to_owned()).into();
    }
    if folder.is_empty() || is_on_hub(written) {
        return written.into();
    }
    if matches!(written.split('/').next(), Some("" | "~")) {
        return written.into();
    }
    let mut rest = written.split('/').filter(|part| !matches!(*part, "" | ".")).peekable();
    let mut parts: Vec<_> = folder.split('/').collect();
    if rest.peek() == Some(&OUT) {
        parts.clear();
    }
    while !parts.is_empty() && rest.next_if_eq(&"..").is_some() {
        parts.pop();
    }
    parts.extend(rest);
    unambiguous(parts.join("/")).into()
}

/// Like [`from_root`], for a word that is a path only if it has a slash, and else a name on PATH.
pub fn program_from_root<'a>(folder: &str, written: &'a str) -> Cow<'a, str> {
    if !written.contains('/') {
        return written.into();
    }
    let path = from_root(folder, written);
    if path.contains('/') { path } else { format!("./{path}").into() }
}

/// A relative path, spelt so that it is taken for neither the home folder nor a name on the hub.
fn unambiguous(path: String) -> String {
    match path.as_str() {
        "" => ".".to_owned(),
        _ if path.starts_with('~') || is_on_hub(&path) => format!("./{path}"),
        _ => path,
    }
}

/// Fills in the variables of a target's `entries`, and respells its paths from the root.
pub(crate) fn apply(keys: &[Setting], entries: &mut [Entry]) -> Result<(), Problem> {
    for index in 0..entries.len() {
        let Some(key) = keys.iter().find(|key| key.name == entries[index].name) else { continue };
        let has_variable = |item: &Value| item.as_text().is_some_and(|text| text.contains("${"));
        if let Some(source) = key.variables_from
            && entries[index].value.items().iter().any(has_variable)
        {
            let variables = entries.iter().find(|entry| entry.name == source);
            let variables = variables.map(|entry| entry.value.clone());
            if let Data::List(items) = &mut entries[index].value.data {
                items.iter_mut().try_for_each(|item| fill_in(item, source, variables.as_ref()))?;
            }
        }
        respell(key.accepts, &mut entries[index].value);
    }
    Ok(())
}

fn respell(accepts: Type, value: &mut Value) {
    let folder = &value.span.document.folder;
    match (accepts, &mut value.data) {
        (Type::Path | Type::Program, Data::Text(text)) => {
            let respell = if let Type::Path = accepts { from_root } else { program_from_root };
            if let Cow::Owned(path) = respell(folder, text) {
                *text = path;
            }
        }
        (Type::List(item), Data::List(items)) => {
            items.iter_mut().for_each(|value| respell(*item, value));
        }
        (Type::Map(item), Data::Table(entries)) => {
            entries.iter_mut().for_each(|entry| respell(*item, &mut entry.value));
        }
        (Type::Table(keys), Data::Table(entries)) => {
            for entry in entries {
                if let Some(key) = keys.iter().find(|key| key.name == entry.name) {
                    respell(key.accepts, &mut entry.value);
                }
            }
        }
        (Type::Either(options), data) => {
            if let Some(option) = Type::fitting(options, data) {
                respell(option, value);
            }
        }
        _ => {}
    }
}

/// Replaces each `${NAME}` in `item` by its value among `variables`, which is the key `source`.
fn fill_in(item: &mut Value, source: &str, variables: Option<&Value>) -> Result<(), Problem> {
    let Value { data: Data::Text(text), span } = item else { return Ok(()) };
    let mut filled = String::new();
    let mut rest = text.as_str();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            filled.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (name, after) = after.split_once('}').ok_or_else(|| {
            Problem::at(span, format_args!("`{text}` has a `${{` that is not closed"))
                .help("write `${NAME}` for a variable, or `$${` for those two signs")
        })?;
        let value = variables.and_then(|variables| value_of(variables, name)).ok_or_else(|| {
            Problem::at(span, format_args!("`${{{name}}}` is not set in this target's `{source}`"))
                .help(format_args!(
                    "write `{source}.{name} = \"VALUE\"`, or pass it on with \
                     `{source} = [\"{name}\"]` and export it"
                ))
        })?;
        filled.extend([before, &value]);
        rest = after;
    }
    filled += rest;
    if filled.is_empty() || filled.contains('\0') {
        return Err(Problem::at(
            span,
            format_args!("`{text}` comes to {filled:?}, which is no path"),
        ));
    }
    *text = filled;
    Ok(())
}

/// The value of `name` in a table of values, or in a list of `NAME=value` and of the names and
/// patterns that are passed on from the caller.
fn value_of(variables: &Value, name: &str) -> Option<String> {
    if let Data::Table(entries) = &variables.data {
        let value = &entries.iter().find(|entry| entry.name == name)?.value;
        return Some(value.as_text().map_or_else(|| value.to_json().to_string(), str::to_owned));
    }
    let items = || variables.items().iter().filter_map(Value::as_text);
    let written = items().find_map(|item| item.strip_prefix(name)?.strip_prefix('='));
    let passes = |item| Glob::new(item).is_ok_and(|glob| glob.compile_matcher().is_match(name));
    let passed = || items().any(passes).then(|| std::env::var(name).ok())?;
    written.map(str::to_owned).or_else(passed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_of_a_model_is_respelt_from_the_root() {
        let cases = [
            ("net.onnx", "models/m/net.onnx"),
            ("./data/*.npy", "models/m/data/*.npy"),
            (".", "models/m"),
            ("../n/x", "models/n/x"),
            ("../..", "."),
            ("../../../x", "../x"),
            ("../../~", "./~"),
            ("//shared/x", "shared/x"),
            ("out/a/x", "out/a/x"),
            ("./out/a/x", "out/a/x"),
            ("outer", "models/m/outer"),
            ("/data", "/data"),
            ("~/data", "~/data"),
            ("hf:org/name", "hf:org/name"),
        ];
        for (written, expected) in cases {
            assert_eq!(from_root("models/m", written), expected, "{written}");
        }
        assert_eq!(program_from_root("m", "cc"), "cc");
        assert_eq!(program_from_root("m", "../cc"), "./cc");
    }
}
