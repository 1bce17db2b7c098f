//! The small nodes of a search: the model's layers, and a table that raises some of them.

use std::collections::BTreeSet;

use anyhow::Result;
use mlkiln_graph::{Graph, Input, Node, NodeRef, Run};
use serde::{Deserialize, Serialize};

use crate::deploy::Recipe;
use crate::layers::{computing_layers, ensure_known, named_in};
use crate::transformed::{CALIBRATION_TABLE, QUANTIZE_TABLE, TOP};

/// Half of F16's range, which leaves room for inputs beyond the calibration's.
const LARGEST_FOR_F16: f64 = 32768.0;

/// The facts of the node that lists a model's layers.
#[derive(Serialize, Deserialize)]
pub struct Candidates {
    /// The layers that the user's own table leaves open, in order.
    pub layers: Vec<String>,
    /// Whether all that the calibration has seen is well within the range of F16.
    pub fits_f16: bool,
}

/// Adds the node `id`, whose facts are the [`Candidates`] of `recipe`.
pub fn list_layers(graph: &Graph, id: String, recipe: &Recipe) -> Result<NodeRef> {
    let module = recipe.model.output(TOP)?;
    let Recipe { calibration, quantize_table, .. } = recipe.clone();
    let node = Node::new(id, "cnn layers", crate::logic::SEARCH).input(TOP, &module);
    let node =
        declare(declare(node, CALIBRATION_TABLE, &calibration), QUANTIZE_TABLE, &quantize_table);
    Ok(graph.add(node, move |run| {
        let module = String::from_utf8_lossy(&run.read_input(&module)?).into_owned();
        let given = text_of(run, &quantize_table)?;
        ensure_known(&given, &module)?;
        let mut taken = BTreeSet::from_iter(named_in(&given).map(String::from));
        let mut layers = computing_layers(&module);
        layers.retain(|layer| taken.insert(layer.clone()));
        let ranges = text_of(run, &calibration)?;
        let rows = ranges.lines().filter(|line| !line.starts_with('#'));
        let mut bounds =
            rows.flat_map(|row| row.split_whitespace().skip(1)).flat_map(str::parse::<f64>);
        let fits_f16 = bounds.all(|bound| bound.abs() <= LARGEST_FOR_F16);
        run.set_facts(&Candidates { layers, fits_f16 })
    }))
}

/// Adds the node `id`, whose output [`QUANTIZE_TABLE`] is the user's table `given`, if any, and then
/// `lines`. The node shows `note`.
pub fn write_table(
    graph: &Graph,
    id: String,
    given: Option<Input>,
    lines: String,
    note: Option<String>,
) -> NodeRef {
    let node = Node::new(id, "quantize table", crate::logic::SEARCH).setting("layers", &lines);
    let node = node.setting("note", note.as_deref().unwrap_or_default());
    graph.add(declare(node, QUANTIZE_TABLE, &given), move |run| {
        let start = text_of(run, &given)?;
        let start = if start.trim().is_empty() { "# layer format" } else { start.trim_end() };
        note.iter().for_each(|note| run.note(note));
        run.output_bytes(QUANTIZE_TABLE, format!("{start}\n{lines}"))
    })
}

fn declare(node: Node, label: &'static str, file: &Option<Input>) -> Node {
    file.iter().fold(node, |node, file| node.input(label, file))
}

fn text_of(run: &Run<'_>, file: &Option<Input>) -> Result<String> {
    let bytes = file.as_ref().map(|file| run.read_input(file)).transpose()?;
    Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
}
