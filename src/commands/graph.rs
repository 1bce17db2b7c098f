//! `mlkiln graph`.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use clap::{Args, ValueEnum};
use mlkiln_driver::survey::{Survey, is_due, survey};
use mlkiln_graph::NodeId;
use serde::Serialize;
use serde_json::json;

use crate::cli::Global;
use crate::console::{answer, answer_json};
use crate::fold::fold;
use crate::project::Project;
use crate::survey::note_unknown_pieces;

const DUE_COLOUR: &str = "#f6d7b0";
const CACHED_COLOUR: &str = "#dfe5ea";

#[derive(Args)]
pub struct Arguments {
    /// What to draw, as for `build` [default: all targets]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// The language to print
    #[arg(long, value_enum, default_value_t = Format::Dot, ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Draw each layer's nodes, instead of one for all like layers
    #[arg(long)]
    unfolded: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Dot,
    Mermaid,
    Json,
}

/// One box in the picture: a node, or like nodes of several layers.
#[derive(Serialize)]
struct Vertex<'a> {
    id: String,
    /// The nodes that the box stands for.
    members: Vec<&'a NodeId>,
    /// Whether the cache has the result of every member.
    cached: bool,
}

pub fn run(global: &Global, arguments: &Arguments) -> Result<()> {
    let Survey { visits, unknown_pieces, .. } =
        survey(&mut Project::open(global)?, &arguments.targets)?;
    note_unknown_pieces(&unknown_pieces);
    let numbered = visits.iter().enumerate().map(|(at, visit)| (&visit.id, (at, visit)));
    let folds = fold(numbered, |(at, _)| arguments.unfolded.then_some(*at));
    let vertices: Vec<_> = (folds.into_iter())
        .map(|fold| Vertex {
            id: fold.label,
            members: fold.items.iter().map(|(_, visit)| &visit.id).collect(),
            cached: !fold.items.iter().any(|(_, visit)| is_due(visit)),
        })
        .collect();
    let members =
        vertices.iter().enumerate().flat_map(|(at, v)| v.members.iter().map(move |&id| (id, at)));
    let places: HashMap<_, _> = members.collect();
    let pairs = visits.iter().flat_map(|visit| visit.after.iter().map(|(_, id)| (id, &visit.id)));
    let edges = pairs.filter_map(|(from, to)| Some((*places.get(from)?, places[to])));
    let edges: BTreeSet<_> = edges.filter(|(from, to)| from != to).collect();

    let colour = |vertex: &Vertex<'_>| if vertex.cached { CACHED_COLOUR } else { DUE_COLOUR };
    match if arguments.json { Format::Json } else { arguments.format } {
        Format::Json => {
            let edge = |&(from, to): &(usize, usize)| json!({"from": vertices[from].id, "to": vertices[to].id});
            let edges: Vec<_> = edges.iter().map(edge).collect();
            answer_json(
                &json!({"nodes": vertices, "edges": edges, "unknown_pieces": unknown_pieces}),
            )?;
        }
        Format::Dot => {
            answer(
                "digraph mlkiln {\n  rankdir=LR;\n  node [shape=box, style=\"rounded,filled\"];",
            );
            for (at, vertex) in vertices.iter().enumerate() {
                let label =
                    vertex.id.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
                answer(format_args!(
                    "  n{at} [label=\"{label}\", fillcolor=\"{}\"];",
                    colour(vertex)
                ));
            }
            edges.iter().for_each(|(from, to)| answer(format_args!("  n{from} -> n{to};")));
            answer("}");
        }
        Format::Mermaid => {
            answer("flowchart LR");
            for (at, vertex) in vertices.iter().enumerate() {
                let label: String = vertex.id.chars().map(mermaid_character).collect();
                answer(format_args!("  n{at}[\"{label}\"]\n  style n{at} fill:{}", colour(vertex)));
            }
            edges.iter().for_each(|(from, to)| answer(format_args!("  n{from} --> n{to}")));
        }
    }
    Ok(())
}

/// Mermaid reads HTML and Markdown in a label, unless a character is written as its number.
fn mermaid_character(c: char) -> String {
    if c.is_alphanumeric() || "_-./:,{} ".contains(c) {
        c.to_string()
    } else {
        format!("#{};", u32::from(c))
    }
}
