//! Which targets a command line names.

use std::collections::BTreeSet;

use crate::build_file::BuildFile;
use crate::problem::Problem;
use crate::target::Target;

impl BuildFile {
    /// The indexes of the targets that `words` name, in the file's order; all if there are no
    /// words. A word is a target, a pattern with `*`, or a table that is no target itself, which
    /// stands for its variants and matrix.
    pub fn select(&self, words: &[impl AsRef<str>]) -> Result<Vec<usize>, Problem> {
        if words.is_empty() {
            return Ok((0..self.targets.len()).collect());
        }
        let mut chosen = BTreeSet::new();
        for word in words.iter().map(AsRef::as_ref) {
            let found = match self.index_of(word) {
                Some(index) => vec![index],
                None if word.contains(['*', '?', '[']) => self.matching(word).unwrap_or_default(),
                None => self.places.names.members_of(word),
            };
            if found.is_empty() {
                let problem = Problem::new(format_args!("there is no target `{word}`"));
                return Err(problem.suggest(word, self.targets.iter().map(Target::name)));
            }
            chosen.extend(found);
        }
        Ok(chosen.into_iter().collect())
    }

    /// The indexes of the targets whose names `pattern` matches. `None` if it is no valid glob.
    pub fn matching(&self, pattern: &str) -> Option<Vec<usize>> {
        self.places.names.matching(pattern)
    }
}
