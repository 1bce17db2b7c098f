//! The page of `eval --html`: the table, quality against speed and size, and the error by layer.

use std::fmt::{self, Write};

use super::plot::{self, Axis, Series};
use super::rows::{Comparison, Row};
use crate::columns::Align;
use crate::html::{self, Escaped};

/// The page's name in `out/`.
pub const NAME: &str = "mlkiln-eval.html";

const STYLE: &str = include_str!("page.css");

/// A figure as an axis shows it.
struct Measure {
    /// The figure's name in a caption.
    name: &'static str,
    axis_title: &'static str,
    of: fn(&Row) -> Option<f64>,
}

/// How far a model is from its reference. Less is better.
const LOSSES: [Measure; 2] = [
    Measure { name: "KL", axis_title: "KL (lower is better)", of: |row| row.figure("kl") },
    Measure {
        name: "Cosine",
        axis_title: "1 − cosine (lower is better)",
        of: |row| Some(1.0 - row.figure("cosine")?),
    },
];

const COSTS: [Measure; 2] = [
    Measure {
        name: "speed",
        axis_title: "Tokens a second, estimated",
        of: |row| row.figure("tokens_per_second"),
    },
    Measure {
        name: "size",
        axis_title: "Size, MB",
        of: |row| Some(row.figure("bmodel_bytes")? / 1e6),
    },
];

/// The whole page.
pub fn render(comparison: &Comparison) -> Result<String, fmt::Error> {
    let mut page = html::opening("Variants compared", STYLE);
    table(&mut page, comparison)?;
    for note in comparison.notes() {
        writeln!(page, "<p>{}</p>", Escaped(note))?;
    }
    page.push_str("<div id=\"plots\">\n");
    for loss in &LOSSES {
        COSTS.iter().try_for_each(|cost| loss_against(&mut page, comparison, loss, cost))?;
    }
    error_by_layer(&mut page, comparison)?;
    Ok(page + "</div></html>\n")
}

fn table(page: &mut String, comparison: &Comparison) -> fmt::Result {
    let columns = comparison.columns();
    let class = |align| if align == Align::Right { " class=\"number\"" } else { "" };
    page.push_str("<div class=\"scroll\"><table><tr><td></td>");
    for column in &columns {
        write!(page, "<th{}>{}</th>", class(column.align), column.heading)?;
    }
    for row in 0..comparison.rows.len() {
        write!(page, "\n<tr><td><b class=\"{}\">{}</b></td>", plot::colour(row), row + 1)?;
        for column in &columns {
            write!(page, "<td{}>{}</td>", class(column.align), Escaped(&column.cells[row]))?;
        }
    }
    writeln!(page, "</table></div>")
}

fn loss_against(
    page: &mut String,
    comparison: &Comparison,
    loss: &Measure,
    cost: &Measure,
) -> fmt::Result {
    let point = |row: &Row| Some([(cost.of)(row)?, (loss.of)(row)?]);
    let caption = format!("{} against {}", loss.name, cost.name);
    let titles = [cost.axis_title, loss.axis_title];
    figure(page, comparison, &caption, titles, |row| point(row).into_iter().collect())
}

fn error_by_layer(page: &mut String, comparison: &Comparison) -> fmt::Result {
    let points = |row: &Row| {
        // Without the embedding, a block's place is its number.
        let layers = row.layers.iter().filter(|layer| layer.name != "embedding").enumerate();
        layers.map(|(place, layer)| [place as f64, layer.error * 100.0]).collect()
    };
    let titles = ["Layer, from 0", "Distance from the reference, %"];
    figure(page, comparison, "Error by layer", titles, points)
}

/// A plot of each row's `points`, unless no row has any.
fn figure(
    page: &mut String,
    comparison: &Comparison,
    caption: &str,
    axis_titles: [&str; 2],
    points: impl Fn(&Row) -> Vec<[f64; 2]>,
) -> fmt::Result {
    let series_of = |(index, row): (usize, &Row)| Series {
        row: index,
        title: row.name.clone(),
        is_beaten: row.is_unbeaten == Some(false),
        points: points(row).into_iter().filter(|point| point[1].is_finite()).collect(),
    };
    let series: Vec<_> = comparison.rows.iter().enumerate().map(series_of).collect();
    let all = || series.iter().flat_map(|series| &series.points);
    if all().next().is_none() {
        return Ok(());
    }
    let axes = [0, 1].map(|side| Axis::new(axis_titles[side], all().map(|point| point[side])));
    plot::write(page, caption, axes, &series)
}
