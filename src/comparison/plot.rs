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
/// How many steps span an axis's values at most. Rounding its ends may add one.
const STEPS: f64 = 5.0;
/// How many colours page.css has for rows.
const COLOURS: usize = 7;
/// An axis spans at least this share of its largest value, so that its numbers stay short and a
/// difference too small to matter does not fill the plot.
const LEAST_SPAN: f64 = 0.05;
const DISC_RADIUS: f64 = 10.0;
/// The least distance between the centres of two discs.
const DISC_SPACING: f64 = 2.0 * DISC_RADIUS + 4.0;
/// A disc is moved aside by at most so many times [`DISC_SPACING`], across and down.
const FURTHEST_MOVE: i32 = 4;

/// An axis between two round numbers.
pub struct Axis {
    title: String,
    step: f64,
    start: f64,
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
    /// An axis that spans `values` and little more. It starts at zero or above.
    pub fn new(title: &str, values: impl Iterator<Item = f64>) -> Self {
        let widen = |[least, most]: [f64; 2], value: f64| [least.min(value), most.max(value)];
        let [least, most] = values.fold([f64::INFINITY, 0.0], widen);
        let most = if most > 0.0 { most } else { 1.0 };
        let least = least.clamp(0.0, most * (1.0 - LEAST_SPAN));
        let span = most - least;
        let power = 10f64.powf((span / STEPS).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
        let step = steps.find(|step| step * STEPS >= span).unwrap_or(10.0 * power);
        let start = (least / step).floor() * step;
        Self { title: title.to_owned(), step, start, end: (most / step).ceil() * step }
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let steps = ((self.end - self.start) / self.step).round() as u32;
        (0..=steps).map(|count| self.start + f64::from(count) * self.step)
    }

    /// Where `value` lies, from 0 at the start to 1 at the end.
    fn share(&self, value: f64) -> f64 {
        ((value - self.start) / (self.end - self.start)).max(0.0)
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

/// The place nearest to `point` for a disc that covers none of the `others`.
fn free_place(point: [f64; 2], others: &[[f64; 2]]) -> [f64; 2] {
    let distance = |a: &[f64; 2], b: &[f64; 2]| (a[0] - b[0]).hypot(a[1] - b[1]);
    let moves = || (-FURTHEST_MOVE..=FURTHEST_MOVE).map(|count| f64::from(count) * DISC_SPACING);
    let places = moves().flat_map(|x| moves().map(move |y| [point[0] + x, point[1] + y]));
    let is_free = |place: &[f64; 2]| {
        let is_inside = (LEFT..=RIGHT).contains(&place[0].round())
            && (TOP..=BOTTOM).contains(&place[1].round());
        is_inside && others.iter().all(|other| distance(place, other).round() >= DISC_SPACING)
    };
    let nearer = |a: &[f64; 2], b: &[f64; 2]| distance(a, &point).total_cmp(&distance(b, &point));
    places.filter(is_free).min_by(nearer).unwrap_or(point)
}

/// Writes a figure with its `caption`. A series of several points is a line that ends in its disc.
/// A disc that would cover another is moved aside, and a dotted line leads to its point.
pub fn write(
    page: &mut String,
    caption: &str,
    [x, y]: [Axis; 2],
    series: &[Series],
) -> fmt::Result {
    let across = |value: f64| LEFT + x.share(value) * (RIGHT - LEFT);
    let down = |value: f64| BOTTOM - y.share(value) * (BOTTOM - TOP);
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
    let mut discs = Vec::new();
    for Series { row, title, is_beaten, points } in series {
        let places: Vec<_> =
            points.iter().map(|point| [across(point[0]), down(point[1])]).collect();
        let Some(&end) = places.last() else { continue };
        let disc @ [left, top] = free_place(end, &discs);
        discs.push(disc);
        let beaten = if *is_beaten { " beaten" } else { "" };
        write!(page, "<g class=\"{}{beaten}\"><title>{}</title>", colour(*row), Escaped(title))?;
        if places.len() > 1 {
            let line: Vec<_> = places.iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
            write!(page, "<polyline points=\"{}\"/>", line.join(" "))?;
        }
        if disc != end {
            let [x, y] = end;
            write!(page, "<path class=\"leader\" d=\"M{x:.1} {y:.1}L{left:.1} {top:.1}\"/>")?;
        }
        write!(page, "<circle cx=\"{left:.1}\" cy=\"{top:.1}\" r=\"{DISC_RADIUS}\"/>")?;
        write!(page, "<text x=\"{left:.1}\" y=\"{top:.1}\">{}</text></g>", row + 1)?;
    }
    writeln!(page, "</svg></figure>")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks(values: &[f64]) -> String {
        let axis = Axis::new("", values.iter().copied());
        axis.ticks().map(plain).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn an_axis_spans_its_values_and_little_more() {
        assert_eq!(ticks(&[124.0, 131.5, 142.0]), "120 125 130 135 140 145");
        assert_eq!(ticks(&[0.000_006, 0.278]), "0 0.1 0.2 0.3");
        assert_eq!(ticks(&[41.3, 41.3]), "39 39.5 40 40.5 41 41.5");
        assert_eq!(ticks(&[0.0, -1e-9]), "0 0.2 0.4 0.6 0.8 1");
    }

    #[test]
    fn discs_of_one_point_stay_apart_and_inside_the_plot() {
        let mut discs = Vec::new();
        for _ in 0..20 {
            discs.push(free_place([RIGHT, TOP], &discs));
        }
        assert_eq!(discs[0], [RIGHT, TOP]);
        for (index, &[x, y]) in discs.iter().enumerate() {
            assert!(x <= RIGHT && y >= TOP, "{x} {y}");
            assert!(
                discs[..index].iter().all(|it| (it[0] - x).hypot(it[1] - y) > 2.0 * DISC_RADIUS)
            );
        }
    }
}
