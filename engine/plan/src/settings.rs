//! A checked table of Build.toml.

use std::fmt::Display;
use std::time::Duration;

use mlkiln_cache::Digest;

use crate::problem::Problem;
use crate::setting::{self, Fallback, Setting, Type};
use crate::span::Span;
use crate::value::{Data, Entry, Value};

/// The settings of one target or section, checked against its [`Setting`]s.
///
/// A getter gives the written value, else the key's default. It gives `None` or nothing if there is
/// neither, or if a key of [several types](Type::Either) was written in another form.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) name: String,
    pub(crate) span: Option<Span>,
    pub(crate) keys: &'static [Setting],
    pub(crate) entries: Vec<Entry>,
}

impl Settings {
    /// The name of the target or section.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The folder of the Build.toml that the table belongs to, as seen from the project's root. It
    /// is empty for the root's own.
    pub fn folder(&self) -> &str {
        self.span.as_ref().map_or("", |span| &span.document.folder)
    }

    /// The folder that paths in the value of `key` start from, as seen from the project's root. It
    /// is for [`from_root`](crate::from_root), where only the kind can tell which words are paths.
    pub fn folder_of(&self, key: &str) -> &str {
        self.value(key).map_or("", |value| &value.span.document.folder)
    }

    /// Every value of the type [`Type::Path`], also in lists and tables, with the key that holds it.
    pub fn paths(&self) -> Vec<(&str, &str)> {
        let mut paths = Vec::new();
        for entry in &self.entries {
            setting::paths_in(self.keys, std::slice::from_ref(entry), &mut |path| {
                paths.extend(path.as_text().map(|text| (entry.name.as_str(), text)));
            });
        }
        paths
    }

    /// Whether `key` was written.
    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    /// The value of a key of the type [`Type::Flag`].
    pub fn flag(&self, key: &str) -> bool {
        self.data(key)
            .map_or(self.fallback(key) == Fallback::True, |data| *data == Data::Flag(true))
    }

    /// A [`Type::Integer`] or [`Type::Size`].
    pub fn integer(&self, key: &str) -> Option<u64> {
        match (self.data(key), self.fallback(key)) {
            (Some(Data::Integer(number)), _) => u64::try_from(*number).ok(),
            (None, Fallback::Integer(number)) => Some(number),
            _ => None,
        }
    }

    /// The value of a key of the type [`Type::Float`].
    pub fn float(&self, key: &str) -> Option<f64> {
        match (self.data(key), self.fallback(key)) {
            (Some(&Data::Float(number)), _) | (None, Fallback::Float(number)) => Some(number),
            _ => self.integer(key).map(|number| number as f64),
        }
    }

    /// A [`Type::Text`], [`Type::Choice`] (as the table spells it) or [`Type::Path`].
    pub fn text(&self, key: &str) -> Option<&str> {
        match (self.value(key), self.fallback(key)) {
            (Some(value), _) => value.as_text(),
            (None, Fallback::Text(text)) => Some(text),
            _ => None,
        }
    }

    /// The value of a key of the type [`Type::Duration`].
    pub fn duration(&self, key: &str) -> Option<Duration> {
        Duration::try_from_secs_f64(self.float(key)?).ok()
    }

    /// The value of a key of the type [`Type::Pair`].
    pub fn pair(&self, key: &str) -> Option<[u64; 2]> {
        self.integers(key).try_into().ok()
    }

    /// A list of strings or paths.
    pub fn texts(&self, key: &str) -> Vec<&str> {
        self.items(key).iter().filter_map(Value::as_text).collect()
    }

    /// A list of whole numbers.
    pub fn integers(&self, key: &str) -> Vec<u64> {
        self.items(key).iter().filter_map(|item| item.to_json().as_u64()).collect()
    }

    /// A list of numbers.
    pub fn floats(&self, key: &str) -> Vec<f64> {
        self.items(key).iter().filter_map(|item| item.to_json().as_f64()).collect()
    }

    /// A [`Type::Table`] or [`Type::Map`].
    pub fn table(&self, key: &str) -> Option<Settings> {
        let Value { data: Data::Table(entries), span } = self.value(key)? else { return None };
        let keys = self.key(key).and_then(|key| table_keys(key.accepts)).unwrap_or_default();
        Some(Self {
            name: self.name.clone(),
            span: Some(span.clone()),
            keys,
            entries: entries.clone(),
        })
    }

    /// The names and values of a [`Type::Map`]. A number or a flag is given as its text.
    pub fn text_pairs(&self, key: &str) -> Vec<(&str, String)> {
        let Some(Data::Table(entries)) = self.data(key) else { return Vec::new() };
        let text = |value: &Value| {
            value.as_text().map_or_else(|| value.to_json().to_string(), str::to_owned)
        };
        entries.iter().map(|entry| (entry.name.as_str(), text(&entry.value))).collect()
    }

    /// The keys that were written, in order.
    pub fn written(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    /// A written value of any type.
    pub fn json(&self, key: &str) -> Option<serde_json::Value> {
        self.value(key).map(Value::to_json)
    }

    /// Every written value and every default.
    pub fn to_json(&self) -> serde_json::Map<String, serde_json::Value> {
        let defaults =
            self.keys.iter().filter_map(|key| Some((key.name.to_owned(), key.default_json()?)));
        defaults.chain(self.entries.iter().map(|e| (e.name.clone(), e.value.to_json()))).collect()
    }

    /// A digest of what was written.
    pub fn fingerprint(&self) -> Digest {
        Digest::of_value("settings", &self.entries)
    }

    /// A problem that points at the value of `key`, or at the table if that was not written.
    pub fn problem(&self, key: &str, message: impl Display) -> Problem {
        self.problem_at(self.value(key), message)
    }

    /// A problem that points at the string `item` in the list `key`.
    pub fn item_problem(&self, key: &str, item: &str, message: impl Display) -> Problem {
        self.problem_at(self.item(key, item), message)
    }

    /// The string `item` in the list `key`, or else the whole value of `key`.
    pub(crate) fn item(&self, key: &str, item: &str) -> Option<&Value> {
        self.items(key).iter().rfind(|value| value.as_text() == Some(item)).or(self.value(key))
    }

    fn problem_at(&self, value: Option<&Value>, message: impl Display) -> Problem {
        match value.map(|value| &value.span).or(self.span.as_ref()) {
            Some(span) => Problem::at(span, message),
            None => Problem::new(message),
        }
    }

    fn items(&self, key: &str) -> &[Value] {
        self.value(key).map(Value::items).unwrap_or_default()
    }

    fn data(&self, key: &str) -> Option<&Data> {
        self.value(key).map(|value| &value.data)
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.entries.iter().find(|entry| entry.name == key).map(|entry| &entry.value)
    }

    fn fallback(&self, key: &str) -> Fallback {
        self.key(key).map_or(Fallback::Unset, |key| key.fallback)
    }

    fn key(&self, name: &str) -> Option<&'static Setting> {
        self.keys.iter().find(|key| key.name == name)
    }
}

impl Setting {
    /// The setting's default, if it has one.
    pub fn default_json(&self) -> Option<serde_json::Value> {
        Some(match (self.fallback, self.accepts) {
            (Fallback::Unset, Type::Flag) => false.into(),
            (Fallback::Unset | Fallback::Required, _) => return None,
            (Fallback::True, _) => true.into(),
            (Fallback::Integer(number), _) => number.into(),
            (Fallback::Float(number), _) => number.into(),
            (Fallback::Text(text), _) => text.into(),
        })
    }
}

fn table_keys(accepts: Type) -> Option<&'static [Setting]> {
    match accepts {
        Type::Table(keys) => Some(keys),
        Type::Either(options) => options.iter().find_map(|&option| table_keys(option)),
        _ => None,
    }
}
