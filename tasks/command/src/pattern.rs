//! Globs among a task's inputs.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};
use mlkiln_plan::WILDCARDS;

/// A glob over paths in the project. One that matches a folder takes all that is in it.
pub(crate) struct Pattern {
    text: String,
    /// How many components a match has, unless `**` or `{` leaves that open.
    depth: Option<usize>,
    matcher: GlobMatcher,
}

impl Pattern {
    pub(crate) fn new(text: &str) -> Result<Self, globset::Error> {
        let glob = GlobBuilder::new(text).literal_separator(true).build()?;
        let depth = (!text.contains("**") && !text.contains('{')).then(|| text.split('/').count());
        Ok(Self { text: text.to_owned(), depth, matcher: glob.compile_matcher() })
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
