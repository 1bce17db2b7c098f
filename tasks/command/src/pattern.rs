//! Globs among a task's inputs and outputs.

use std::path::Path;

use globset::{GlobBuilder, GlobSet};
use mlkiln_plan::WILDCARDS;

/// How many components of a glob may each be read in two ways. Each doubles the readings.
const MAX_BRACKETED: usize = 6;

/// A glob over paths. One that matches a folder takes all that is in it. Brackets and braces also
/// stand for themselves, so `data/[v2]/*.csv` finds the folder `[v2]`.
pub(crate) struct Pattern {
    text: String,
    /// How many components a match has, unless `**` or `{` leaves that open.
    depth: Option<usize>,
    matcher: GlobSet,
}

impl Pattern {
    pub(crate) fn new(text: &str) -> Result<Self, globset::Error> {
        let compile = |text: &str| GlobBuilder::new(text).literal_separator(true).build();
        let globs: Vec<_> = readings(text).iter().filter_map(|text| compile(text).ok()).collect();
        if globs.is_empty() {
            compile(text)?;
        }
        let depth = (!text.contains("**") && !text.contains('{')).then(|| text.split('/').count());
        Ok(Self { text: text.to_owned(), depth, matcher: GlobSet::new(globs)? })
    }

    /// The glob as it was written.
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// The text that every match starts with.
    pub(crate) fn literal_start(&self) -> &str {
        self.text.split(|c| WILDCARDS.contains(&c) || c == '\\').next().unwrap_or_default()
    }

    /// The folder that holds every match, which is empty for the project's own, and the component
    /// of the glob that follows it.
    pub(crate) fn split_at_wildcard(&self) -> (&str, &str) {
        let start = self.text.split(WILDCARDS).next().unwrap_or_default();
        let folder = start.rsplit_once('/').map_or("", |(folder, _)| folder);
        let rest = self.text[folder.len()..].trim_start_matches('/');
        (folder, rest.split('/').next().unwrap_or_default())
    }

    /// Whether one of its components is just `name`.
    pub(crate) fn names(&self, name: &str) -> bool {
        self.text.split('/').any(|component| component == name)
    }

    /// Whether it takes `path`. A name with wildcard characters in it also stands for itself.
    pub(crate) fn matches(&self, path: &str) -> bool {
        let mut paths = Path::new(path).ancestors().filter(|path| !path.as_os_str().is_empty());
        paths.any(|path| self.matcher.is_match(path) || path.as_os_str() == &*self.text)
    }

    /// Whether it can take `path`, or something below it.
    pub(crate) fn may_reach(&self, path: &str) -> bool {
        let fits = |(glob, name): (&str, &str)| {
            let mut literals = glob.split(['*', '?', '[', ']', '\\']);
            name.starts_with(literals.next().unwrap_or_default())
                && name.ends_with(literals.next_back().unwrap_or_default())
        };
        let globs =
            self.text.split('/').take_while(|glob| !glob.contains("**") && !glob.contains('{'));
        let leads_on = self.depth.is_none_or(|depth| path.split('/').count() < depth);
        (leads_on && globs.zip(path.split('/')).all(fits)) || self.matches(path)
    }
}

/// `glob`, with the brackets and braces of each component both as they are and escaped.
fn readings(glob: &str) -> Vec<String> {
    const BRACKETS: [char; 4] = ['[', ']', '{', '}'];
    let mut readings = vec![String::new()];
    for component in glob.split_inclusive('/') {
        let mut spellings = vec![component.to_owned()];
        if component.contains(BRACKETS) && readings.len() < 1 << MAX_BRACKETED {
            let escape =
                |text: String, bracket: &char| text.replace(*bracket, &format!("\\{bracket}"));
            spellings.push(BRACKETS.iter().fold(component.to_owned(), escape));
        }
        let longer =
            |start: &String| Vec::from_iter(spellings.iter().map(|end| format!("{start}{end}")));
        readings = readings.iter().flat_map(longer).collect();
    }
    readings
}
