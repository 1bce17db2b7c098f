//! Tables for the terminal.

/// Which side of a column its cells keep to.
#[derive(Clone, Copy, PartialEq)]
pub enum Align {
    Left,
    Right,
}

/// A column with its heading, and a cell for each row.
pub struct Column {
    pub heading: &'static str,
    pub align: Align,
    pub cells: Vec<String>,
}

impl Column {
    pub fn new(heading: &'static str, align: Align, cells: impl Iterator<Item = String>) -> Self {
        Self { heading, align, cells: cells.collect() }
    }

    /// Whether no row has anything in this column.
    pub fn is_empty(&self) -> bool {
        self.cells.iter().all(String::is_empty)
    }
}

/// The heading and the rows as lines. Empty columns are left out.
pub fn lines(columns: &[Column]) -> Vec<String> {
    let rows = columns.first().map_or(0, |column| column.cells.len());
    let mut lines = vec![Vec::new(); rows + 1];
    for column in columns.iter().filter(|column| !column.is_empty()) {
        let texts = || [column.heading].into_iter().chain(column.cells.iter().map(String::as_str));
        let width = texts().map(|text| text.chars().count()).max().unwrap_or_default();
        for (line, text) in lines.iter_mut().zip(texts()) {
            let text = text.replace(char::is_control, "?");
            line.push(match column.align {
                Align::Left => format!("{text:width$}"),
                Align::Right => format!("{text:>width$}"),
            });
        }
    }
    lines.iter().map(|cells| cells.join("  ").trim_end().to_owned()).collect()
}
