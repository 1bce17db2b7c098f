//! The rows of a comparison, and which of them no other beats.

use mlkiln_plan::BuildFile;
use mlkiln_plan::figures::{FIELDS, Figures, LayerError, Measured};
use serde_json::{Map, Value, json};

use crate::columns::{Align, Column};

/// The figures by which one variant beats another, each with the sign that makes more better.
const MERITS: [(&str, f64); 7] = [
    ("kl", -1.0),
    ("cosine", 1.0),
    ("accuracy", 1.0),
    ("bmodel_bytes", -1.0),
    ("device_bytes", -1.0),
    ("tokens_per_second", 1.0),
    ("first_token_seconds", -1.0),
];

/// The figures that differ if the reference, the data or the windows do.
const CONDITIONS: [&str; 4] = ["tokens", "reference_perplexity", "samples", "reference_accuracy"];

/// By what share one reference's figures may differ between two chips' forms of the model.
const REFERENCE_ROUNDING: f64 = 1e-4;

/// The rows, in the order of Build.toml.
pub struct Comparison {
    pub rows: Vec<Row>,
}

/// One target's figures.
#[derive(Default)]
pub struct Row {
    pub name: String,
    pub figures: Figures,
    pub layers: Vec<LayerError>,
    pub details: Vec<String>,
    /// Whether no rival beats it. `None` if it has no rival, or the rows have not been ranked.
    pub is_unbeaten: Option<bool>,
    kind: &'static str,
    model: Value,
}

impl Comparison {
    pub fn new(file: &BuildFile, mut measured: Vec<Measured>) -> Self {
        measured.sort_by_key(|one| one.target);
        let row = |Measured { target, figures, layers, details }| {
            let target = &file.targets()[target];
            Row {
                name: target.name().to_owned(),
                figures,
                layers,
                details,
                is_unbeaten: None,
                kind: target.kind.name,
                model: target.settings.to_json().remove("model").unwrap_or_default(),
            }
        };
        Self { rows: measured.into_iter().map(row).collect() }
    }

    /// Works out which rows no rival beats.
    pub fn rank(&mut self) {
        for index in 0..self.rows.len() {
            let row = &self.rows[index];
            let mut rivals = self.rows.iter().filter(|other| other.is_rival_of(row)).peekable();
            let has_rivals = rivals.peek().is_some();
            let is_beaten = rivals.any(|rival| rival.beats(row));
            self.rows[index].is_unbeaten = has_rivals.then_some(!is_beaten);
        }
    }

    /// The names, each figure that some row has, and the marks.
    pub fn columns(&self) -> Vec<Column> {
        let names = self.rows.iter().map(|row| row.name.clone());
        let mut columns = vec![Column::new("Target", Align::Left, names)];
        for field in FIELDS {
            let cell = |row: &Row| field.of(&row.figures).map(field.show).unwrap_or_default();
            columns.push(Column::new(field.heading, Align::Right, self.rows.iter().map(cell)));
        }
        let mark = |row: &Row| if row.is_unbeaten == Some(true) { "*" } else { "" }.to_owned();
        columns.push(Column::new("Unbeaten", Align::Left, self.rows.iter().map(mark)));
        columns.retain(|column| !column.is_empty());
        columns
    }

    /// What the reader must know about the table. A detail that all rows have stands once.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.rows.iter().any(|row| row.is_unbeaten.is_some()) {
            notes.push(
                "* No variant with the same reference and data is as good in quality, size, memory and \
                 speed, and better in one."
                    .to_owned(),
            );
        }
        let is_shared = |line: &String| self.rows.iter().all(|row| row.details.contains(line));
        let first = self.rows.first().into_iter().flat_map(|row| &row.details);
        notes.extend(first.filter(|line| is_shared(line)).cloned());
        for row in &self.rows {
            let own = row.details.iter().filter(|line| !is_shared(line));
            notes.extend(own.map(|line| format!("{}: {line}", row.name)));
        }
        notes
    }

    /// The answer to `--json`.
    pub fn to_json(&self, with_layers: bool) -> Value {
        let entry = |row: &Row| {
            let mut figures = row.figures.clone();
            figures.extend(row.is_unbeaten.map(|mark| ("unbeaten".to_owned(), mark.into())));
            figures.extend(with_layers.then(|| ("layers".to_owned(), json!(row.layers))));
            figures.insert("notes".to_owned(), json!(row.details));
            (row.name.clone(), Value::Object(figures))
        };
        json!({ "targets": self.rows.iter().map(entry).collect::<Map<_, _>>() })
    }
}

impl Row {
    /// The figure of this name, if the row has it.
    pub fn figure(&self, name: &str) -> Option<f64> {
        self.figures.get(name)?.as_f64()
    }

    /// Whether a user would choose between the two: variants of one table, or builds of one model,
    /// that were measured against one reference on the same data.
    fn is_rival_of(&self, other: &Self) -> bool {
        let is_one_table = self.name.split('.').next() == other.name.split('.').next();
        let is_alike = |name: &&str| match (self.figure(name), other.figure(name)) {
            (Some(own), Some(theirs)) => (own - theirs).abs() <= REFERENCE_ROUNDING * own.abs(),
            (own, theirs) => own == theirs,
        };
        self.name != other.name
            && self.kind == other.kind
            && (is_one_table || self.model == other.model)
            && CONDITIONS.iter().all(is_alike)
    }

    /// Whether this row is no worse than `other` in any merit, and better in one. Where only one of
    /// them has a figure, as for a chip of unknown speed, neither beats the other.
    fn beats(&self, other: &Self) -> bool {
        let lead = |&(name, sign): &(&str, f64)| match (self.figure(name), other.figure(name)) {
            (Some(own), Some(theirs)) => (own - theirs) * sign,
            (None, None) => 0.0,
            _ => f64::NEG_INFINITY,
        };
        MERITS.iter().all(|merit| lead(merit) >= 0.0)
            && MERITS.iter().any(|merit| lead(merit) > 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marks(rows: &[(&str, Value)]) -> Vec<Option<bool>> {
        let row = |(name, figures): &(&str, Value)| Row {
            name: (*name).to_owned(),
            figures: figures.as_object().unwrap().clone(),
            model: name.split('.').next().into(),
            ..Row::default()
        };
        let mut comparison = Comparison { rows: rows.iter().map(row).collect() };
        comparison.rank();
        comparison.rows.iter().map(|row| row.is_unbeaten).collect()
    }

    #[test]
    fn a_variant_is_beaten_only_by_one_that_is_nowhere_worse() {
        let marks = marks(&[
            ("m.small", json!({"kl": 0.2, "bmodel_bytes": 10})),
            ("m.calibrated", json!({"kl": 0.06, "bmodel_bytes": 10})),
            ("m.exact", json!({"kl": 0.001, "bmodel_bytes": 30})),
            ("m.twin", json!({"kl": 0.001, "bmodel_bytes": 30})),
            ("other", json!({"kl": 0.0, "bmodel_bytes": 1})),
        ]);
        assert_eq!(marks, [Some(false), Some(true), Some(true), Some(true), None]);
    }

    #[test]
    fn figures_of_different_texts_are_not_ranked() {
        let marks = marks(&[
            ("m.a", json!({"kl": 0.1, "reference_perplexity": 20.0})),
            ("m.b", json!({"kl": 0.2, "reference_perplexity": 21.0})),
        ]);
        assert_eq!(marks, [None, None]);
    }

    #[test]
    fn an_unknown_speed_decides_nothing() {
        let marks = marks(&[
            ("m.known", json!({"kl": 0.1, "tokens_per_second": 9})),
            ("m.unknown", json!({"kl": 0.2})),
        ]);
        assert_eq!(marks, [Some(true), Some(true)]);
    }
}
