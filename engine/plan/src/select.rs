//! Which targets a command line names.

use std::collections::BTreeSet;

use globset::Glob;

use crate::{BuildFile, Problem, Target};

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
            let matching = |matches: &dyn Fn(&str) -> bool| -> Vec<usize> {
                (0..self.targets.len()).filter(|&at| matches(self.targets[at].name())).collect()
            };
            let found = match (self.index_of(word), Glob::new(word)) {
                (Some(at), _) => vec![at],
                (None, Ok(glob)) if word.contains(['*', '?', '[']) => {
                    let pattern = glob.compile_matcher();
                    matching(&|name| pattern.is_match(name))
                }
                (None, _) => matching(&|name| is_in_family(name, word)),
            };
            if found.is_empty() {
                let problem = Problem::new(format_args!("there is no target `{word}`"));
                return Err(problem.suggest(word, self.targets.iter().map(Target::name)));
            }
            chosen.extend(found);
        }
        Ok(chosen.into_iter().collect())
    }
}

/// Whether `name` is `family`, or a variant or combination of it.
pub(crate) fn is_in_family(name: &str, family: &str) -> bool {
    name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
