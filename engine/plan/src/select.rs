//! Which targets a command line names.

use std::collections::BTreeSet;
use std::path::Path;

use crate::build_file::BuildFile;
use crate::problem::Problem;
use crate::target::Target;

impl BuildFile {
    /// The indexes of the targets that `words` name, in the file's order. Without words they are
    /// the default targets among those [in scope](Self::in_scope). A word is a target, a pattern
    /// with `*`, or a table that is no target itself, which stands for its variants and matrix.
    pub fn select(&self, words: &[impl AsRef<str>]) -> Result<Vec<usize>, Problem> {
        if words.is_empty() {
            return Ok(self.in_scope().filter(|&at| self.targets[at].is_default()).collect());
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
        Ok(chosen.into_iter().filter(|index| !self.excluded.contains(index)).collect())
    }

    /// Like [`select`](Self::select), but a pattern that matches a default target leaves out those
    /// with `default = false`. So `'*'` publishes nothing, and `'publish.*'` does.
    pub fn select_to_build(&self, words: &[impl AsRef<str>]) -> Result<Vec<usize>, Problem> {
        if words.is_empty() {
            return self.select(words);
        }
        let is_default = |index: &usize| self.targets[*index].is_default();
        let mut chosen = BTreeSet::new();
        for word in words.iter().map(AsRef::as_ref) {
            let matched = word.contains(['*', '?', '[']).then(|| self.matching(word)).flatten();
            let is_broad =
                self.index_of(word).is_none() && matched.iter().flatten().any(is_default);
            chosen
                .extend(self.select(&[word])?.into_iter().filter(|at| !is_broad || is_default(at)));
        }
        Ok(chosen.into_iter().collect())
    }

    /// The targets of the Build.toml that the command was started at, and of those below it.
    pub fn in_scope(&self) -> impl Iterator<Item = usize> {
        (0..self.targets.len()).filter(|index| {
            self.has_in_scope(self.targets[*index].settings.folder())
                && !self.excluded.contains(index)
        })
    }

    /// Whether the targets of the Build.toml in `folder` are [in scope](Self::in_scope).
    pub fn has_in_scope(&self, folder: &str) -> bool {
        self.is_at_root() || Path::new(folder).starts_with(&self.here)
    }

    /// Leaves the targets that `words` name out of every later selection. A selected target that
    /// reads one of them still has it built.
    pub fn exclude(&mut self, words: &[String]) -> Result<(), Problem> {
        if !words.is_empty() {
            let named = self.select(words)?;
            self.excluded.extend(named);
        }
        Ok(())
    }

    /// The indexes of the targets whose names `pattern` matches. `None` if it is no valid glob.
    pub fn matching(&self, pattern: &str) -> Option<Vec<usize>> {
        self.places.names.matching(pattern)
    }
}
