//! Finds targets by name, family or pattern, without looking at every name.

use std::collections::HashMap;
use std::sync::OnceLock;

use globset::Glob;

/// The characters that make a path or a name a pattern.
pub const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// The most bytes in a target's name, which must fit in the name of a folder and of a file.
pub(crate) const MAX_NAME_LENGTH: usize = 200;

/// The targets' names. A target is known by its index in the order of the files.
#[derive(Debug, Default)]
pub(crate) struct Names {
    indexes: HashMap<String, usize>,
    sorted: OnceLock<SortedNames>,
    /// Each name is spelt backwards here, so that names with one ending lie together.
    sorted_backwards: OnceLock<SortedNames>,
}

type SortedNames = Vec<(String, usize)>;

impl Names {
    pub(crate) fn with_capacity(count: usize) -> Self {
        Self { indexes: HashMap::with_capacity(count), ..Self::default() }
    }

    /// Adds a name, and gives the index of the target that had it before, if any.
    pub(crate) fn insert(&mut self, name: &str, index: usize) -> Option<usize> {
        self.indexes.insert(name.to_owned(), index)
    }

    pub(crate) fn index_of(&self, name: &str) -> Option<usize> {
        self.indexes.get(name).copied()
    }

    /// The variants and combinations of the table `family`.
    pub(crate) fn members_of(&self, family: &str) -> Vec<usize> {
        let members = starting_with(self.sorted(), &format!("{family}."));
        members.iter().map(|(_, index)| *index).collect()
    }

    /// The targets that `pattern` matches, in the order of the files. `None` if it is no glob.
    pub(crate) fn matching(&self, pattern: &str) -> Option<Vec<usize>> {
        let glob = Glob::new(pattern).ok()?.compile_matcher();
        let candidates = self.candidates(pattern).into_iter();
        let mut found: Vec<_> =
            candidates.filter(|(name, _)| glob.is_match(name)).map(|(_, index)| index).collect();
        found.sort_unstable();
        Some(found)
    }

    /// The names that start as `pattern` does, or those that end as it does if they are fewer.
    fn candidates(&self, pattern: &str) -> SortedNames {
        let mut literals = pattern.split(['*', '?', '[', ']', '{', '}', '\\']);
        let by_start = starting_with(self.sorted(), literals.next().unwrap_or_default());
        let ending = backwards(literals.next_back().unwrap_or_default());
        let by_end =
            starting_with(self.sorted_backwards.get_or_init(|| self.sort(backwards)), &ending);
        if by_start.len() <= by_end.len() {
            return by_start.to_vec();
        }
        by_end.iter().map(|(name, index)| (backwards(name), *index)).collect()
    }

    fn sorted(&self) -> &SortedNames {
        self.sorted.get_or_init(|| self.sort(str::to_owned))
    }

    fn sort(&self, spell: fn(&str) -> String) -> SortedNames {
        let mut names: Vec<_> =
            self.indexes.iter().map(|(name, index)| (spell(name), *index)).collect();
        names.sort_unstable();
        names
    }
}

/// Whether `name` is `family`, or a variant or combination of it.
pub(crate) fn is_in_family(name: &str, family: &str) -> bool {
    name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether `word` is the target `name`, its family, or a pattern that matches it.
pub fn is_named_by(name: &str, word: &str) -> bool {
    is_in_family(name, word) || Glob::new(word).is_ok_and(|it| it.compile_matcher().is_match(name))
}

/// Whether `c` cannot stand in a target's name.
pub(crate) fn is_unfit(c: char) -> bool {
    c.is_control() || "/\\:*?[]".contains(c)
}

fn starting_with<'a>(sorted: &'a [(String, usize)], start: &str) -> &'a [(String, usize)] {
    let rest = &sorted[sorted.partition_point(|(name, _)| name.as_str() < start)..];
    &rest[..rest.partition_point(|(name, _)| name.starts_with(start))]
}

fn backwards(text: &str) -> String {
    text.chars().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn thousand_pairs() -> Names {
        let mut names = Names::default();
        for index in 0..2000 {
            names.insert(&format!("t{}.{}", index / 2, ["a", "b"][index % 2]), index);
        }
        names
    }

    #[test]
    fn a_pattern_is_tried_only_on_names_that_start_or_end_like_it() {
        let names = thousand_pairs();
        for (pattern, tried) in [("t7.*", 2), ("*t7.b", 1), ("t*999.a", 1), ("t7.{a,b}", 2)] {
            assert_eq!(names.candidates(pattern).len(), tried, "{pattern}");
        }
    }

    #[test]
    fn the_index_finds_what_trying_every_name_finds() {
        let names = thousand_pairs();
        for pattern in ["*", "t7*", "*7.b", "t?.[ab]", "{t1,t22}.a", "t1.[!a]", "*5*", "t\\1.a"] {
            let glob = Glob::new(pattern).unwrap().compile_matcher();
            let all = names.indexes.iter().filter(|(name, _)| glob.is_match(name));
            let mut expected: Vec<_> = all.map(|(_, index)| *index).collect();
            expected.sort_unstable();
            assert!(!expected.is_empty());
            assert_eq!(names.matching(pattern).unwrap(), expected, "{pattern}");
        }
        assert_eq!(names.members_of("t7"), [14, 15]);
    }
}
