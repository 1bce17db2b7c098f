//! One table of Build.toml as its targets: itself, its variants and its matrix.

use std::collections::{HashMap, HashSet};

use crate::build_file::Target;
use crate::kind::Kind;
use crate::problem::{Problem, Problems, nearest};
use crate::setting::{self, COMMON_KEYS, Setting, Type};
use crate::settings::Settings;
use crate::span::Span;
use crate::value::{Data, Entry, Value, replace, take};

/// Far above any real matrix, and low enough to expand in a second.
const MAX_COMBINATIONS: usize = 100_000;

/// A target's name is a folder's, and the start of a file's.
const MAX_NAME_LENGTH: usize = 200;

/// A key of the matrix, or one inside a table (`env.MODE`), with its values.
struct Axis {
    path: Vec<(String, Span)>,
    values: Vec<Value>,
    /// The index of each value, by its JSON text.
    indexes: HashMap<String, usize>,
}

/// Turns tables into targets, and collects what is wrong with them.
pub(crate) struct Expander<'a> {
    pub(crate) kind: &'static Kind,
    pub(crate) targets: &'a mut Vec<Target>,
    pub(crate) problems: &'a mut Problems,
}

impl Expander<'_> {
    /// Adds the targets of the table `entry`, on top of the checked `defaults`.
    pub(crate) fn expand(&mut self, entry: Entry, defaults: &[Entry]) {
        let Some(mut entries) = self.problems.take(named_table(entry.clone_name(), entry.value))
        else {
            return;
        };
        let variants = take(&mut entries, "variant");
        let matrix = take(&mut entries, "matrix");
        let base = self.layer(defaults, entries);
        let Some(variants) = variants else {
            return self.add(entry.name, &entry.name_span, base, matrix);
        };
        // A table that only its variants complete is no target itself.
        if matrix.is_some() || setting::missing(self.kind.keys, &base).is_none() {
            self.add(entry.name.clone(), &entry.name_span, base.clone(), matrix);
        }
        let variants = self.problems.take(table_of("variant", variants.value)).unwrap_or_default();
        if variants.is_empty() && setting::missing(self.kind.keys, &base).is_some() {
            self.add(entry.name.clone(), &entry.name_span, base.clone(), None);
        }
        for variant in variants {
            let Some(mut entries) =
                self.problems.take(named_table(variant.clone_name(), variant.value))
            else {
                continue;
            };
            let matrix = take(&mut entries, "matrix");
            let entries = self.layer(&base, entries);
            self.add(
                format!("{}.{}", entry.name, variant.name),
                &variant.name_span,
                entries,
                matrix,
            );
        }
    }

    /// Checks `entries` and puts them over `below`.
    pub(crate) fn layer(&mut self, below: &[Entry], mut entries: Vec<Entry>) -> Vec<Entry> {
        setting::check_all(&self.keys(), &mut entries, self.problems);
        if below.is_empty() {
            return entries;
        }
        let mut all = below.to_vec();
        entries.into_iter().for_each(|entry| replace(&mut all, entry));
        all
    }

    fn add(&mut self, name: String, span: &Span, entries: Vec<Entry>, matrix: Option<Entry>) {
        let Some(matrix) = matrix else { return self.push(name, span, entries, Vec::new()) };
        let combined = self.combine(&name, &entries, matrix);
        self.problems.take(combined);
    }

    fn push(&mut self, name: String, span: &Span, entries: Vec<Entry>, axes: Vec<String>) {
        if name.len() > MAX_NAME_LENGTH {
            let message = format!(
                "a target's name may have {MAX_NAME_LENGTH} bytes; this makes one of {}",
                name.len()
            );
            return self
                .problems
                .push(Problem::at(span, message).help("use shorter names, or variants"));
        }
        let settings = Settings { name, span: Some(span.clone()), keys: self.kind.keys, entries };
        self.targets.push(Target { kind: self.kind, settings, axes });
    }

    fn combine(&mut self, name: &str, base: &[Entry], matrix: Entry) -> Result<(), Problem> {
        let span = &matrix.name_span;
        let mut entries = table_of("matrix", matrix.value)?;
        let exclude = take(&mut entries, "exclude");
        let mut axes = Vec::new();
        for entry in entries {
            axes.extend(self.axes(entry)?);
        }
        let count =
            axes.iter().try_fold(1_usize, |count, axis| count.checked_mul(axis.values.len()));
        let Some(count) = count.filter(|&count| count <= MAX_COMBINATIONS) else {
            return Err(Problem::at(
                span,
                format_args!(
                    "this matrix has more than the limit of {MAX_COMBINATIONS} combinations"
                ),
            ));
        };
        if axes.is_empty() {
            return Err(
                Problem::at(span, "this matrix is empty").help("give a key a list of values")
            );
        }
        if axes.len() > MAX_NAME_LENGTH {
            return Err(Problem::at(span, "this matrix has too many keys to name its targets"));
        }
        // For each set of axes that exclusions name, the values that they exclude together.
        let mut excluded = HashMap::<Vec<usize>, HashSet<Vec<usize>>>::new();
        for rule in exclude.iter().flat_map(|entry| entry.value.items()) {
            let mut pairs = self.exclusion(rule, &axes)?;
            pairs.sort_unstable();
            let (named, values) = pairs.into_iter().unzip();
            excluded.entry(named).or_default().insert(values);
        }
        let labels: Vec<_> = axes.iter().map(Axis::labels).collect();
        let before = self.targets.len();
        for number in 0..count {
            let picks = picks(number, &axes);
            let picks_of =
                |named: &[usize]| named.iter().map(|&axis| picks[axis]).collect::<Vec<_>>();
            if excluded.iter().any(|(named, values)| values.contains(&picks_of(named))) {
                continue;
            }
            let mut name = name.to_owned();
            let mut entries = base.to_vec();
            for ((axis, labels), &pick) in axes.iter().zip(&labels).zip(&picks) {
                name.extend([".", &labels[pick]]);
                set(&mut entries, &axis.path, axis.values[pick].clone());
            }
            setting::check_all(&self.keys(), &mut entries, self.problems);
            self.push(
                name,
                span,
                entries,
                axes.iter().map(|axis| axis.path[0].0.clone()).collect(),
            );
        }
        if self.targets.len() == before && self.problems.0.is_empty() {
            return Err(Problem::at(span, "`exclude` leaves no combination of this matrix"));
        }
        Ok(())
    }

    fn axes(&self, entry: Entry) -> Result<Vec<Axis>, Problem> {
        let key = setting::find(&self.keys(), &entry).map_err(|problem| {
            match nearest(&entry.name, ["exclude"]) {
                Some(_) => problem.help("did you mean `exclude`?"),
                None => problem,
            }
        })?;
        let axis = |path: Vec<(String, Span)>, value: Value, accepts: Option<Type>| {
            let name = path[path.len() - 1].0.clone();
            let (Data::List(mut values), span) = (value.data, value.span) else {
                return Err(Problem::at(
                    &path[path.len() - 1].1,
                    format_args!("`{name}` in a matrix must be a list of values"),
                ));
            };
            if values.is_empty() {
                return Err(Problem::at(
                    &span,
                    format_args!("`{name}` has no values, so the matrix has no targets"),
                ));
            }
            if let Some(accepts) = accepts {
                values.iter_mut().try_for_each(|value| accepts.check(&name, value))?;
            }
            let texts = values.iter().map(|value| value.to_json().to_string());
            let indexes = texts.enumerate().map(|(index, text)| (text, index)).rev().collect();
            Ok(Axis { path, values, indexes })
        };
        let outer = entry.clone_name();
        match entry.value.data {
            Data::Table(inner) => inner
                .into_iter()
                .map(|e| axis(vec![outer.clone(), e.clone_name()], e.value, None))
                .collect(),
            _ => Ok(vec![axis(vec![outer], entry.value, key.is_offered().then_some(key.accepts))?]),
        }
    }

    /// An exclusion as (axis, value) indexes. One that could match nothing is a mistake.
    fn exclusion(&self, rule: &Value, axes: &[Axis]) -> Result<Vec<(usize, usize)>, Problem> {
        let mut pairs = Vec::new();
        for entry in table_of("each item of exclude", rule.clone())? {
            let own: Vec<_> =
                axes.iter().enumerate().filter(|(_, axis)| axis.path[0].0 == entry.name).collect();
            let unknown = |entry: &Entry| {
                let problem = Problem::at(
                    &entry.name_span,
                    format_args!("`{}` is not in this matrix", entry.name),
                );
                problem.suggest(&entry.name, axes.iter().map(Axis::name))
            };
            let wanted = match (own.first(), &entry.value.data) {
                (None, _) => return Err(unknown(&entry)),
                (Some((_, axis)), Data::Table(inner)) if axis.path.len() > 1 => inner.clone(),
                _ => {
                    let mut entry = entry;
                    setting::find(&self.keys(), &entry)?
                        .accepts
                        .check(&entry.name, &mut entry.value)?;
                    vec![entry]
                }
            };
            for entry in wanted {
                let (at, axis) = own
                    .iter()
                    .find(|(_, axis)| axis.name() == entry.name)
                    .ok_or_else(|| unknown(&entry))?;
                let absent = || {
                    Problem::at(
                        &entry.value.span,
                        format_args!("the matrix has no such `{}` to exclude", entry.name),
                    )
                };
                let index = axis.indexes.get(&entry.value.to_json().to_string());
                pairs.push((*at, *index.ok_or_else(absent)?));
            }
        }
        Ok(pairs)
    }

    fn keys(&self) -> [&'static [Setting]; 2] {
        [self.kind.keys, COMMON_KEYS]
    }
}

impl Axis {
    fn name(&self) -> &str {
        &self.path[self.path.len() - 1].0
    }

    /// Each value's part of a target's name, such as `seq_length-512`. A value that makes no word,
    /// or the same word as another, is named by its position, as in `run-2`.
    fn labels(&self) -> Vec<String> {
        let name = self.name().replace(is_unfit, "_");
        let words: Vec<_> = self.values.iter().map(word).collect();
        let mut uses = HashMap::<_, usize>::new();
        for &index in self.indexes.values() {
            *uses.entry(&words[index]).or_default() += 1;
        }
        let label = |(index, word): (usize, &Option<String>)| {
            let is_number = matches!(self.values[index].data, Data::Integer(_));
            match word {
                Some(text) if is_number || uses.get(word) == Some(&1) => format!("{name}-{text}"),
                _ => format!("{name}-{}", index + 1),
            }
        };
        words.iter().enumerate().map(label).collect()
    }
}

impl Entry {
    fn clone_name(&self) -> (String, Span) {
        (self.name.clone(), self.name_span.clone())
    }
}

/// A value as a word that may stand in a target's name, if it makes one.
fn word(value: &Value) -> Option<String> {
    let word = match &value.data {
        Data::Text(text) => text.trim_end_matches('/').rsplit('/').next()?.to_owned(),
        Data::List(items) => items.iter().map(word).collect::<Option<Vec<_>>>()?.join("x"),
        Data::Table(_) => return None,
        _ => value.to_json().to_string(),
    };
    let plain = word.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
    (plain && (1..=64).contains(&word.len())).then_some(word)
}

/// The value of each axis in combination `number`. The last axis varies fastest.
fn picks(mut number: usize, axes: &[Axis]) -> Vec<usize> {
    let mut picks = vec![0; axes.len()];
    for (pick, axis) in picks.iter_mut().zip(axes).rev() {
        (*pick, number) = (number % axis.values.len(), number / axis.values.len());
    }
    picks
}

/// Sets a key, or one inside a table, keeping the table's other keys.
pub(crate) fn set(entries: &mut Vec<Entry>, path: &[(String, Span)], value: Value) {
    let Some(((name, span), rest)) = path.split_first() else { return };
    let value = if rest.is_empty() {
        value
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

fn named_table((name, span): (String, Span), value: Value) -> Result<Vec<Entry>, Problem> {
    let Data::Table(entries) = value.data else {
        let problem = Problem::at(&span, format_args!("`{name}` is outside any target"));
        return Err(
            problem.help("give the table a name, as in [llm.NAME] or [llm.NAME.variant.NAME]")
        );
    };
    if name.is_empty()
        || name.starts_with(['.', '-'])
        || name.contains(is_unfit)
        || name.trim() != name
    {
        let problem = Problem::at(&span, format_args!("{name:?} cannot be the name of a target"));
        return Err(
            problem.help("a name starts with a letter or digit, and has none of / \\ : * ? [ ]")
        );
    }
    Ok(entries)
}

fn is_unfit(c: char) -> bool {
    c.is_control() || "/\\:*?[]".contains(c)
}
