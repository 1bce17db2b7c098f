//! TOML values that remember where they were written.

use serde::Serialize;

use crate::problem::Problem;
use crate::span::Span;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Value {
    pub(crate) data: Data,
    #[serde(skip)]
    pub(crate) span: Span,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) enum Data {
    Flag(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Value>),
    Table(Vec<Entry>),
}

/// A key of a table, with its value.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Entry {
    pub(crate) name: String,
    #[serde(skip)]
    pub(crate) name_span: Span,
    pub(crate) value: Value,
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.data == other.data
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.value) == (&other.name, &other.value)
    }
}

impl Value {
    pub(crate) fn as_text(&self) -> Option<&str> {
        match &self.data {
            Data::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The items of a list; any other value is its own only item.
    pub(crate) fn items(&self) -> &[Value] {
        match &self.data {
            Data::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// The value's type in words, for a message such as "this is a list".
    pub(crate) fn type_name(&self) -> &'static str {
        match self.data {
            Data::Flag(_) => "true or false",
            Data::Integer(_) => "a whole number",
            Data::Float(_) => "a fraction",
            Data::Text(_) => "a string",
            Data::List(_) => "a list",
            Data::Table(_) => "a table",
        }
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        match &self.data {
            Data::Flag(flag) => (*flag).into(),
            Data::Integer(number) => (*number).into(),
            Data::Float(number) => (*number).into(),
            Data::Text(text) => text.as_str().into(),
            Data::List(items) => items.iter().map(Self::to_json).collect(),
            Data::Table(entries) => entries.iter().map(|e| (&e.name, e.value.to_json())).collect(),
        }
    }
}

impl Entry {
    /// The key and where it is written.
    pub(crate) fn clone_name(&self) -> (String, Span) {
        (self.name.clone(), self.name_span.clone())
    }

    /// Whether this is a table of variables in its other form, a list of `NAME=value` and `NAME`.
    fn is_variable_list(&self) -> bool {
        self.name == "env" && matches!(self.value.data, Data::List(_) | Data::Text(_))
    }
}

/// Gives the variable `name` a value in a list of `NAME=value` and `NAME`, and keeps the others.
fn set_variable(items: &mut Vec<Value>, name: &str, mut value: Value) {
    items.retain(|item| item.as_text().and_then(|text| text.split('=').next()) != Some(name));
    // Any other value stays as it is, for the key's check to refuse.
    match &value.data {
        Data::Text(text) => value.data = Data::Text(format!("{name}={text}")),
        Data::Flag(_) | Data::Integer(_) => {
            value.data = Data::Text(format!("{name}={}", value.to_json()));
        }
        Data::Float(_) | Data::List(_) | Data::Table(_) => {}
    }
    items.push(value);
}

/// Puts `entry` in place of the one with its name, or adds it.
pub(crate) fn replace(entries: &mut Vec<Entry>, entry: Entry) {
    match entries.iter_mut().find(|old| old.name == entry.name) {
        Some(old) => *old = entry,
        None => entries.push(entry),
    }
}

/// Gives each table in `entries` the keys that only its namesake in `base` has. An empty table
/// stays empty, which is how a variant does without them.
pub(crate) fn inherit(entries: &mut [Entry], base: &[Entry]) {
    for entry in entries {
        let below = base.iter().find(|below| below.name == entry.name);
        if let (Some(below), Data::Table(own)) = (below, &entry.value.data)
            && below.is_variable_list()
            && !own.is_empty()
        {
            let mut items = below.value.items().to_vec();
            own.iter().for_each(|it| set_variable(&mut items, &it.name, it.value.clone()));
            entry.value.data = Data::List(items);
        } else if let Some(Data::Table(below)) = below.map(|below| &below.value.data)
            && let Data::Table(own) = &mut entry.value.data
            && !own.is_empty()
        {
            for entry in std::mem::replace(own, below.clone()) {
                replace(own, entry);
            }
        }
    }
}

/// Takes the entry `name` out of `entries`.
pub(crate) fn take(entries: &mut Vec<Entry>, name: &str) -> Option<Entry> {
    entries.iter().position(|entry| entry.name == name).map(|at| entries.remove(at))
}

/// Sets a key, or one inside a table, keeping the table's other keys.
pub(crate) fn set(entries: &mut Vec<Entry>, path: &[(String, Span)], value: Value) {
    let Some(((name, span), rest)) = path.split_first() else { return };
    let value = if rest.is_empty() {
        value
    } else if let Some(list) = entries.iter().find(|it| it.name == *name && it.is_variable_list()) {
        let mut items = list.value.items().to_vec();
        set_variable(&mut items, &rest[0].0, value);
        Value { data: Data::List(items), span: span.clone() }
    } else {
        let mut inner = match take(entries, name).map(|entry| entry.value.data) {
            Some(Data::Table(inner)) => inner,
            _ => Vec::new(),
        };
        set(&mut inner, rest, value);
        Value { data: Data::Table(inner), span: span.clone() }
    };
    replace(entries, Entry { name: name.clone(), name_span: span.clone(), value });
}

/// The entries of `value`, which must be a table. Messages call it `what`.
pub(crate) fn table_of(what: &str, value: Value) -> Result<Vec<Entry>, Problem> {
    let found = value.type_name();
    match value.data {
        Data::Table(entries) => Ok(entries),
        _ => Err(Problem::at(
            &value.span,
            format_args!("{what} must be a table, but this is {found}"),
        )),
    }
}
