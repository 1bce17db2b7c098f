//! From the scores of samples to the figures of `eval`.

use anyhow::{Result, ensure};
use mlkiln_plan::commands::count;
use mlkiln_plan::figures::{Figures, LayerError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::labels::Label;

/// The output of a node that scores samples: a JSON list with a [`Score`] for each.
pub const SCORES: &str = "scores.json";

/// How many of the worst samples are named.
const WORST: usize = 5;

/// How a built model does on one sample, beside the reference.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Score {
    /// The lowest cosine among the outputs.
    cosine: f64,
    /// Where the first output has its maximum, unless it is empty or holds a NaN.
    class: Option<u64>,
    reference_class: Option<u64>,
    /// The length of the first output.
    classes: u64,
}

impl Score {
    fn agrees(&self) -> bool {
        self.class.is_some() && self.class == self.reference_class
    }
}

/// The facts of a node that measures a target.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The figures, by name.
    pub figures: Figures,
    /// Lines for the reader.
    #[serde(default)]
    pub details: Vec<String>,
    /// The error after each layer, if that is known.
    #[serde(default)]
    pub layers: Vec<LayerError>,
}

impl Report {
    /// The report on the samples `names`.
    pub(crate) fn of(names: &[String], scores: &[Score]) -> Result<Self> {
        ensure!(!scores.is_empty() && scores.len() == names.len(), "not every sample has a score");
        let mut report = Self::default();
        report.set("samples", scores.len());
        report.set("cosine", mean(scores.iter().map(|score| score.cosine)));
        report.set("top1", mean(scores.iter().map(|score| f64::from(score.agrees()))));

        let mut worst: Vec<_> = names.iter().zip(scores).collect();
        worst.sort_by(|a, b| a.1.cosine.total_cmp(&b.1.cosine));
        worst.truncate(WORST);
        let entry = |(name, score): &(&String, &Score)| {
            let Score { cosine, class, reference_class, .. } = score;
            json!({"sample": name, "cosine": cosine, "class": class, "reference_class": reference_class})
        };
        report.set("worst", worst.iter().map(entry).collect::<Vec<_>>());
        let line = |(name, score): &(&String, &Score)| {
            let classes = match (score.class, score.reference_class) {
                (Some(ours), Some(theirs)) if ours != theirs => {
                    format!(", class {ours} instead of {theirs}")
                }
                _ => String::new(),
            };
            format!("{name} ({:.5}{classes})", score.cosine)
        };
        let lines: Vec<_> = worst.iter().map(line).collect();
        report.details.push(format!("lowest cosines: {}", lines.join(", ")));
        Ok(report)
    }

    /// Adds the accuracies on those samples that have a label in the file `written`.
    pub(crate) fn add_labels(
        &mut self,
        written: &str,
        labels: &[Option<Label>],
        scores: &[Score],
    ) -> Result<()> {
        let labelled: Vec<_> = labels
            .iter()
            .zip(scores)
            .filter_map(|(label, score)| Some(((*label)?, score)))
            .collect();
        for (Label { class, line }, Score { classes, .. }) in &labelled {
            ensure!(
                class < classes,
                "line {line} of `{written}` has the class {class}, but the model's first output has \
                 only {classes}; classes count from 0"
            );
        }
        let accuracy = |class_of: fn(&Score) -> Option<u64>| {
            mean(
                labelled
                    .iter()
                    .map(|(label, score)| f64::from(class_of(score) == Some(label.class))),
            )
        };
        self.set("accuracy", accuracy(|score| score.class));
        self.set("reference_accuracy", accuracy(|score| score.reference_class));
        self.set("labelled", labelled.len());
        if labelled.len() < scores.len() {
            let without = count(scores.len() - labelled.len(), "sample");
            self.details.push(format!("the accuracies leave out {without} with no label"));
        }
        Ok(())
    }

    /// Sets a figure.
    pub fn set(&mut self, name: &str, value: impl Into<serde_json::Value>) {
        self.figures.insert(name.to_owned(), value.into());
    }

    /// The figures that limits apply to, as in "top-1 99.5%, cosine 0.99991".
    pub fn summary(&self) -> String {
        let figure = |name: &str| self.figures.get(name).and_then(serde_json::Value::as_f64);
        let percent = |name, word| Some(format!("{word} {:.1}%", 100.0 * figure(name)?));
        let cosine = figure("cosine").map(|cosine| format!("cosine {cosine:.5}"));
        let parts = [percent("top1", "top-1"), cosine, percent("accuracy", "accuracy")];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_means_over_the_samples() {
        let score = |cosine, class| Score { cosine, class, reference_class: Some(1), classes: 3 };
        let scores =
            [score(1.0, Some(1)), score(0.5, Some(2)), score(0.0, None), score(1.0, Some(1))];
        let mut report = Report::of(&["a", "b", "c", "d"].map(String::from), &scores).unwrap();
        let label = |class| Some(Label { class, line: 7 });
        report.add_labels("l", &[label(1), label(1), None, None], &scores).unwrap();
        assert_eq!(report.summary(), "top-1 50.0%, cosine 0.62500, accuracy 50.0%");
        assert_eq!(report.figures["reference_accuracy"], 1.0);
        assert!(report.details[0].contains("c (0.00000), b (0.50000, class 2 instead of 1)"));
        assert!(report.details[1].contains("leave out 2 samples"));
        let error = report.add_labels("l", &[label(3)], &scores).unwrap_err().to_string();
        assert!(error.contains("line 7 of `l` has the class 3"), "{error}");
    }
}
