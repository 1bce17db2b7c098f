//! The keys that a table may have, and what each accepts.

use std::time::Duration;

use crate::duration::parse_duration;
use crate::problem::{Problem, Problems, nearest};
use crate::value::{Data, Entry, Value};

/// Keys that every kind has.
pub(crate) const COMMON_KEYS: &[Setting] = &[
    Setting::new("timeout", Type::Duration, "How long the commands of each node may take."),
    Setting::new("default", Type::Flag, "Whether a build that names no target builds this one.")
        .or(Fallback::True),
];

/// The key that makes a table no more than the base of its variants.
pub(crate) const ABSTRACT: Setting =
    Setting::new("abstract", Type::Flag, "The table is only a base for its variants.");

/// One row of a kind's table of keys.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The name in Build.toml.
    pub name: &'static str,
    /// The values that the key accepts.
    pub accepts: Type,
    /// What holds when it is not written.
    pub fallback: Fallback,
    /// One sentence, shown by editors and by `mlkiln init`.
    pub about: &'static str,
    /// The key whose variables stand for `${NAME}` in this one's items.
    pub variables_from: Option<&'static str>,
}

/// What holds when a key is not written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fallback {
    /// The key has no value; a flag is false.
    Unset,
    /// The target is refused.
    Required,
    /// A flag is true.
    True,
    /// The default of a whole number.
    Integer(u64),
    /// The default of a fraction.
    Float(f64),
    /// The default of a string or choice.
    Text(&'static str),
}

/// What a key accepts. Values are normalised as they are checked, so that each has one spelling.
#[derive(Clone, Copy, Debug)]
pub enum Type {
    /// `true` or `false`.
    Flag,
    /// A whole number from the first bound to the second.
    Integer(u64, u64),
    /// A finite number.
    Float,
    /// Any string.
    Text,
    /// One of these, in any case.
    Choice(&'static [&'static str]),
    /// A string that may be a path. One that leads into `out/NAME` depends on the target `NAME`.
    /// [`Settings`](crate::Settings) give it as seen from the project's root.
    Path,
    /// A program: a name on PATH or, if it has a slash, a path that is given like a [`Path`](Self::Path).
    Program,
    /// Two positive whole numbers: `[672, 896]` or `"672,896"`.
    Pair,
    /// Seconds, or a string such as `"90s"`, `"10m"` or `"2h"`.
    Duration,
    /// Bytes, or a string such as `"20GB"`.
    Size,
    /// A list of these. One value alone is a list of one.
    List(&'static Type),
    /// A table with these keys.
    Table(&'static [Setting]),
    /// A table with any keys, and values of this type.
    Map(&'static Type),
    /// The first of these that has the value's form.
    Either(&'static [Type]),
    /// Nothing: the key is refused with this advice, and never suggested.
    Refused(&'static str),
}

impl Setting {
    /// An optional key without a default.
    pub const fn new(name: &'static str, accepts: Type, about: &'static str) -> Self {
        Self { name, accepts, fallback: Fallback::Unset, about, variables_from: None }
    }

    /// Makes the key required.
    pub const fn required(self) -> Self {
        self.or(Fallback::Required)
    }

    /// Gives the key a default.
    pub const fn or(self, fallback: Fallback) -> Self {
        Self { fallback, ..self }
    }

    /// Lets `${NAME}` in the items of this list stand for the variable `NAME` of the key `source`.
    pub const fn with_variables_from(self, source: &'static str) -> Self {
        Self { variables_from: Some(source), ..self }
    }

    /// Whether the key may be written, and so is shown in suggestions and the schema.
    pub fn is_offered(&self) -> bool {
        !matches!(self.accepts, Type::Refused(_))
    }
}

/// Finds the key for an entry, or says which one was probably meant.
pub(crate) fn find(
    keys: &[&'static [Setting]],
    entry: &Entry,
) -> Result<&'static Setting, Problem> {
    let all = || keys.iter().copied().flatten();
    all().find(|key| key.name == entry.name).ok_or_else(|| {
        let problem = Problem::at(&entry.name_span, format_args!("unknown key `{}`", entry.name));
        let offered = all().filter(|key| key.is_offered()).map(|key| key.name);
        match entry.value.data {
            Data::Table(_)
                if nearest(&entry.name, offered.clone().chain(["variant", "matrix"])).is_none() =>
            {
                problem.help("if this is part of a name with a dot, quote it: [llm.\"qwen2.5\"]")
            }
            Data::Table(_) => problem.suggest(&entry.name, offered.chain(["variant", "matrix"])),
            _ => problem.suggest(&entry.name, offered),
        }
    })
}

/// Checks and normalises `entries`, dropping those that are wrong.
pub(crate) fn check_all(
    keys: &[&'static [Setting]],
    entries: &mut Vec<Entry>,
    problems: &mut Problems,
) {
    entries.retain_mut(|entry| {
        !problems.is_full() && problems.take(check_entry(keys, entry)).is_some()
    });
}

fn check_entry(keys: &[&'static [Setting]], entry: &mut Entry) -> Result<(), Problem> {
    match find(keys, entry)?.accepts {
        Type::Refused(advice) => {
            Err(Problem::at(&entry.name_span, format_args!("`{}` is not supported", entry.name))
                .help(advice))
        }
        accepts => accepts.check(&entry.name, &mut entry.value),
    }
}

impl Type {
    /// Checks and normalises the value of the key `name`.
    pub(crate) fn check(self, name: &str, value: &mut Value) -> Result<(), Problem> {
        let span = value.span.clone();
        let found = value.type_name();
        let wrong = || Problem::at(&span, format_args!("`{name}` must be {}", self.describe()));
        let normal = match (self, &mut value.data) {
            (Self::Flag, Data::Flag(_)) => None,
            (Self::Flag, Data::Text(text)) => {
                Some(Data::Flag(text.trim().to_lowercase().parse().map_err(|_| wrong())?))
            }
            (Self::Integer(low, high), data @ (Data::Integer(_) | Data::Text(_))) => {
                let number = whole(data).filter(|number| (low..=high).contains(number));
                Some(Data::Integer(number.ok_or_else(wrong)? as i64))
            }
            (Self::Float, Data::Float(number)) if number.is_finite() => None,
            (Self::Float, Data::Integer(number)) => Some(Data::Float(*number as f64)),
            (Self::Text | Self::Path | Self::Program, Data::Text(text)) if text.contains('\0') => {
                return Err(Problem::at(&span, format_args!("`{name}` holds a NUL character")));
            }
            (Self::Path, Data::Text(text)) if text.is_empty() => {
                return Err(Problem::at(&span, format_args!("`{name}` holds an empty path")));
            }
            (Self::Text | Self::Path | Self::Program, Data::Text(_)) => None,
            (Self::Choice(choices), Data::Text(text)) => {
                let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim()));
                let unknown = || {
                    Problem::at(&span, format_args!("unknown {name} `{text}`"))
                        .suggest(text, choices.iter().copied())
                };
                Some(Data::Text((*choice.ok_or_else(unknown)?).to_owned()))
            }
            (Self::Pair, data @ (Data::Text(_) | Data::List(_))) => {
                let item =
                    |number: u64| Value { data: Data::Integer(number as i64), span: span.clone() };
                Some(Data::List(pair(data).ok_or_else(wrong)?.map(item).into()))
            }
            (Self::Duration, Data::Integer(1..)) | (Self::Size, Data::Integer(0..)) => None,
            (Self::Duration, Data::Float(seconds))
                if *seconds > 0.0 && Duration::try_from_secs_f64(*seconds).is_ok() =>
            {
                None
            }
            (Self::Duration, Data::Text(text)) => {
                Some(Data::Float(parse_duration(text).map_err(|_| wrong())?.as_secs_f64()))
            }
            (Self::Size, Data::Text(text)) => {
                let size =
                    text.parse::<mlkiln_cache::Size>().ok().and_then(|size| size.0.try_into().ok());
                Some(Data::Integer(size.ok_or_else(wrong)?))
            }
            (Self::List(item), Data::List(items)) => {
                return items.iter_mut().try_for_each(|value| item.check(name, value));
            }
            (Self::List(item), _) => {
                item.check(name, value)?;
                Some(Data::List(vec![value.clone()]))
            }
            (Self::Table(keys), Data::Table(entries)) => {
                entries.iter_mut().try_for_each(|entry| check_entry(&[keys], entry))?;
                return match missing(keys, entries) {
                    Some(key) => {
                        Err(Problem::at(&span, format_args!("`{name}` needs `{}`", key.name))
                            .help(key.about))
                    }
                    None => Ok(()),
                };
            }
            (Self::Map(item), Data::Table(entries)) => {
                return entries
                    .iter_mut()
                    .try_for_each(|entry| item.check(&entry.name, &mut entry.value));
            }
            (Self::Either(options), data) => {
                return Self::fitting(options, data).ok_or_else(wrong)?.check(name, value);
            }
            _ => return Err(wrong().help(format_args!("this is {found}"))),
        };
        if let Some(data) = normal {
            value.data = data;
        }
        Ok(())
    }

    /// The option that `data` is written as; failing that, a list of which it is the only item.
    pub(crate) fn fitting(options: &[Self], data: &Data) -> Option<Self> {
        let exact = options.iter().find(|option| option.has_form_of(data));
        let holds = |option: &&Self| match option {
            Self::List(item) => Self::fitting(std::slice::from_ref(item), data).is_some(),
            _ => false,
        };
        exact.or_else(|| options.iter().find(holds)).copied()
    }

    fn has_form_of(self, data: &Data) -> bool {
        match (self, data) {
            (Self::Either(options), _) => options.iter().any(|option| option.has_form_of(data)),
            (Self::Flag, Data::Flag(_))
            | (Self::Integer(..) | Self::Float | Self::Duration | Self::Size, Data::Integer(_))
            | (Self::Float | Self::Duration, Data::Float(_))
            | (
                Self::Text
                | Self::Choice(_)
                | Self::Path
                | Self::Program
                | Self::Pair
                | Self::Duration
                | Self::Size,
                Data::Text(_),
            )
            | (Self::List(_) | Self::Pair, Data::List(_))
            | (Self::Table(_) | Self::Map(_), Data::Table(_)) => true,
            _ => false,
        }
    }

    /// What it accepts, in words.
    pub fn describe(self) -> String {
        match self {
            Self::Flag => "true or false".into(),
            Self::Integer(low, high) => format!("a whole number from {low} to {high}"),
            Self::Float => "a number".into(),
            Self::Text | Self::Program => "a string".into(),
            Self::Choice(choices) => format!("one of {}", choices.join(", ")),
            Self::Path => "a path in quotes".into(),
            Self::Pair => "two positive numbers, as in [672, 896]".into(),
            Self::Duration => "a time above zero, such as 90, \"10m\" or \"2h\"".into(),
            Self::Size => "a size such as \"20GB\"".into(),
            Self::List(_) => "a list".into(),
            Self::Table(_) | Self::Map(_) => "a table".into(),
            Self::Either(options) => {
                options.iter().map(|o| o.describe()).collect::<Vec<_>>().join(", or ")
            }
            Self::Refused(_) => "left out".into(),
        }
    }

    /// Calls `found` with each path in a checked value.
    pub(crate) fn paths<'a>(self, value: &'a Value, found: &mut impl FnMut(&'a Value)) {
        match (self, &value.data) {
            (Self::Path, _) => found(value),
            (Self::List(item), Data::List(items)) => {
                items.iter().for_each(|v| item.paths(v, found))
            }
            (Self::Map(item), Data::Table(entries)) => {
                entries.iter().for_each(|e| item.paths(&e.value, found))
            }
            (Self::Table(keys), Data::Table(entries)) => paths_in(keys, entries, found),
            (Self::Either(options), data) => {
                Self::fitting(options, data).into_iter().for_each(|o| o.paths(value, found));
            }
            _ => {}
        }
    }
}

/// Calls `found` with each path in the checked `entries`.
pub(crate) fn paths_in<'a>(
    keys: &[Setting],
    entries: &'a [Entry],
    found: &mut impl FnMut(&'a Value),
) {
    for entry in entries {
        if let Some(key) = keys.iter().find(|key| key.name == entry.name) {
            key.accepts.paths(&entry.value, found);
        }
    }
}

/// The first required key that `entries` lack.
pub(crate) fn missing(keys: &'static [Setting], entries: &[Entry]) -> Option<&'static Setting> {
    let mut required = keys.iter().filter(|key| key.fallback == Fallback::Required);
    required.find(|key| !entries.iter().any(|entry| entry.name == key.name))
}

fn whole(data: &Data) -> Option<u64> {
    match data {
        Data::Integer(number) => u64::try_from(*number).ok(),
        Data::Text(text) => text.trim().parse().ok(),
        _ => None,
    }
}

fn pair(data: &Data) -> Option<[u64; 2]> {
    let numbers: Vec<u64> = match data {
        Data::Text(text) => {
            text.split([',', 'x', 'X']).map(|n| n.trim().parse().ok()).collect::<Option<_>>()?
        }
        Data::List(items) => items.iter().map(|item| whole(&item.data)).collect::<Option<_>>()?,
        _ => return None,
    };
    numbers.try_into().ok().filter(|pair: &[u64; 2]| pair.iter().all(|n| (1..=1 << 20).contains(n)))
}
