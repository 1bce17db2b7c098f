//! A comparison on the terminal.

use anyhow::Result;

use super::rows::{Comparison, Row};
use crate::columns::{self, Align, Column};
use crate::console;

/// Prints the comparison on standard output: as JSON, or as a table with its notes.
pub fn print(comparison: &Comparison, as_json: bool, with_layers: bool) -> Result<()> {
    if as_json {
        return console::answer_json(&comparison.to_json(with_layers));
    }
    let mut paragraphs = vec![columns::lines(&comparison.columns()), comparison.notes()];
    if with_layers {
        paragraphs.extend(comparison.rows.iter().map(layer_table));
    }
    paragraphs.retain(|lines| !lines.is_empty() && !comparison.rows.is_empty());
    let paragraphs: Vec<_> = paragraphs.iter().map(|lines| lines.join("\n")).collect();
    console::answer(paragraphs.join("\n\n"));
    Ok(())
}

/// The error after each layer, and how much that layer changed it.
fn layer_table(row: &Row) -> Vec<String> {
    if row.layers.is_empty() {
        return vec![format!("{}: only its outputs are measured, and no layers", row.name)];
    }
    let errors = || row.layers.iter().map(|layer| layer.error * 100.0);
    let changes = errors().zip([0.0].into_iter().chain(errors())).map(|(now, before)| now - before);
    let mut lines =
        vec![format!("{}: how far each layer's output is from the reference's", row.name)];
    lines.extend(columns::lines(&[
        Column::new("Layer", Align::Left, row.layers.iter().map(|layer| layer.name.clone())),
        Column::new("Error", Align::Right, errors().map(|error| format!("{error:.2}%"))),
        Column::new("Change", Align::Right, changes.map(|change| format!("{change:+.2}"))),
    ]));
    lines
}
