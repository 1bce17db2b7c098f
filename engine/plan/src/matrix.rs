//! A table's `matrix`, as one combination for each choice of values.

use std::collections::{HashMap, HashSet};

use crate::names::{MAX_NAME_LENGTH, is_unfit};
use crate::problem::{Problem, nearest};
use crate::setting::{self, Setting, Type};
use crate::span::Span;
use crate::value::{Data, Entry, Value, set, table_of, take};

/// Far above any real matrix, and low enough to expand in a second.
const MAX_COMBINATIONS: usize = 100_000;

/// A key of the matrix, or one inside a table (`env.MODE`), with its values.
struct Axis {
    path: Vec<(String, Span)>,
    values: Vec<Value>,
    /// The index of each value, by its JSON text.
    indexes: HashMap<String, usize>,
}

/// Reads the `matrix` of a table.
pub(crate) struct Matrix {
    /// The keys that the table may have.
    pub(crate) keys: [&'static [Setting]; 2],
}

/// One target of a matrix, whose entries are not checked yet.
pub(crate) struct Combination {
    pub(crate) name: String,
    pub(crate) entries: Vec<Entry>,
    /// The keys that the matrix varies.
    pub(crate) axes: Vec<String>,
}

impl Matrix {
    /// The combinations of `matrix` that are not excluded, over the `base` of the table `name`.
    pub(crate) fn combinations(
        &self,
        name: &str,
        base: &[Entry],
        matrix: Entry,
    ) -> Result<Vec<Combination>, Problem> {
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
        let mut combinations = Vec::new();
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
            let axes = axes.iter().map(|axis| axis.path[0].0.clone()).collect();
            combinations.push(Combination { name, entries, axes });
        }
        if combinations.is_empty() {
            return Err(Problem::at(span, "`exclude` leaves no combination of this matrix"));
        }
        Ok(combinations)
    }

    /// The axes of one key of the matrix: its own, or one for each key inside it.
    fn axes(&self, entry: Entry) -> Result<Vec<Axis>, Problem> {
        let key = setting::find(&self.keys, &entry).map_err(|problem| {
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
                    setting::find(&self.keys, &entry)?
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
