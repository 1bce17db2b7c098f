//! One table of Build.toml as its targets: itself, its variants and its matrix.

use crate::kind::Kind;
use crate::matrix::{Combination, Matrix};
use crate::names::{MAX_NAME_LENGTH, is_unfit};
use crate::problem::{Problem, Problems};
use crate::setting::{self, ABSTRACT, COMMON_KEYS, Setting};
use crate::settings::Settings;
use crate::span::Span;
use crate::target::Target;
use crate::value::{Data, Entry, Value, inherit, replace, table_of, take};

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
        let is_abstract = take(&mut entries, ABSTRACT.name)
            .and_then(|flag| self.problems.take(read_abstract(flag, &variants, &matrix)))
            .unwrap_or_default();
        let base = self.layer(defaults, entries);
        let Some(variants) = variants else {
            return self.add(entry.name, &entry.name_span, base, matrix);
        };
        // A table that only its variants complete is no target itself.
        if matrix.is_some() || (!is_abstract && setting::missing(self.kind.keys, &base).is_none()) {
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
            inherit(&mut entries, &base);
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

    /// Adds one target, or one for each combination of `matrix`.
    fn add(&mut self, name: String, span: &Span, entries: Vec<Entry>, matrix: Option<Entry>) {
        let Some(matrix) = matrix else { return self.push(name, span, entries, Vec::new()) };
        let span = matrix.name_span.clone();
        let combinations = Matrix { keys: self.keys() }.combinations(&name, &entries, matrix);
        for Combination { name, mut entries, axes } in
            self.problems.take(combinations).unwrap_or_default()
        {
            setting::check_all(&self.keys(), &mut entries, self.problems);
            self.push(name, &span, entries, axes);
        }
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
        self.targets.push(Target { kind: self.kind, settings, axes, problem: None });
    }

    fn keys(&self) -> [&'static [Setting]; 2] {
        [self.kind.keys, COMMON_KEYS]
    }
}

/// The value of `abstract`, in a table with these `variants` and this `matrix`.
fn read_abstract(
    mut flag: Entry,
    variants: &Option<Entry>,
    matrix: &Option<Entry>,
) -> Result<bool, Problem> {
    ABSTRACT.accepts.check(&flag.name, &mut flag.value)?;
    let is_abstract = flag.value.data == Data::Flag(true);
    let no_variants = |entry: &Entry| entry.value.data == Data::Table(Vec::new());
    if is_abstract && matrix.is_none() && variants.as_ref().is_none_or(no_variants) {
        let problem = Problem::at(&flag.name_span, "this table is abstract, but has no variants");
        return Err(problem.help("add one, or write `default = false` to build it only by name"));
    }
    Ok(is_abstract)
}

/// The entries of the table of a target or variant, after checking its name.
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
