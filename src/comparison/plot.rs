//! Plots as SVG. A point is a numbered disc, so that long names never overlap; the table is the key.

use std::fmt::{self, Write};

use crate::html::Escaped;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 330.0;
/// The edges of the area that points lie in.
const LEFT: f64 = 76.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = HEIGHT - 56.0;
/// How many steps an axis has at most.
const STEPS: f64 = 5.0;
/// How many colours page.css has for rows.
const COLOURS: usize = 7;

/// An axis from zero to a round number.
pub struct Axis {
    title: String,
    step: f64,
    end: f64,
}

/// One row's point, or its line.
pub struct Series {
    /// The row's index in the table.
    pub row: usize,
    /// Shown when the pointer rests on it.
    pub title: String,
    pub is_beaten: bool,
    pub points: Vec<[f64; 2]>,
}

impl Axis {
    /// An axis that holds all `values`.
    pub fn new(title: &str, values: impl Iterator<Item = f64>) -> Self {
        let largest = values.reduce(f64::max).filter(|&largest| largest > 0.0).unwrap_or(1.0);
        let power = 10f64.powf((largest / STEPS).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
        let step = steps.find(|step| step * STEPS >= largest).unwrap_or(10.0 * power);
        Self { title: title.to_owned(), step, end: (largest / step).ceil() * step }
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=(self.end / self.step).round() as u32).map(|count| f64::from(count) * self.step)
    }
}

/// The class that gives a row its colour.
pub fn colour(row: usize) -> String {
    format!("row{}", row % COLOURS)
}

/// A number with as few decimals as show a tick exactly.
fn plain(value: f64) -> String {
    format!("{value:.9}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Writes a figure with its `caption`. A series of several points is a line that ends in its disc.
pub fn write(
    page: &mut String,
    caption: &str,
    [x, y]: [Axis; 2],
    series: &[Series],
) -> fmt::Result {
    let across = |value: f64| LEFT + value / x.end * (RIGHT - LEFT);
    let down = |value: f64| BOTTOM - value.max(0.0) / y.end * (BOTTOM - TOP);
    write!(page, "<figure><figcaption>{caption}</figcaption>")?;
    write!(page, "<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"{caption}\">")?;
    for tick in x.ticks() {
        let at = across(tick);
        write!(page, "<path class=\"rule\" d=\"M{at:.1} {TOP}V{BOTTOM}\"/>")?;
        write!(page, "<text x=\"{at:.1}\" y=\"{}\">{}</text>", BOTTOM + 24.0, plain(tick))?;
    }
    for tick in y.ticks() {
        let at = down(tick);
        write!(page, "<path class=\"rule\" d=\"M{LEFT} {at:.1}H{RIGHT}\"/>")?;
        let left = LEFT - 13.0;
        write!(page, "<text class=\"end\" x=\"{left}\" y=\"{at:.1}\">{}</text>", plain(tick))?;
    }
    let middle = [(LEFT + RIGHT) / 2.0, (TOP + BOTTOM) / 2.0];
    write!(page, "<text x=\"{}\" y=\"{}\">{}</text>", middle[0], HEIGHT - 10.0, x.title)?;
    write!(page, "<text transform=\"translate(9 {}) rotate(-90)\">{}</text>", middle[1], y.title)?;
    for Series { row, title, is_beaten, points } in series {
        let places: Vec<_> =
            points.iter().map(|point| [across(point[0]), down(point[1])]).collect();
        let Some([left, top]) = places.last() else { continue };
        let beaten = if *is_beaten { " beaten" } else { "" };
        write!(page, "<g class=\"{}{beaten}\"><title>{}</title>", colour(*row), Escaped(title))?;
        if places.len() > 1 {
            let line: Vec<_> = places.iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
            write!(page, "<polyline points=\"{}\"/>", line.join(" "))?;
        }
        write!(page, "<circle cx=\"{left:.1}\" cy=\"{top:.1}\" r=\"10\"/>")?;
        write!(page, "<text x=\"{left:.1}\" y=\"{top:.1}\">{}</text></g>", row + 1)?;
    }
    writeln!(page, "</svg></figure>")
}
