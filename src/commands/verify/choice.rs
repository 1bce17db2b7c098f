//! Which pieces a command line asks to verify.

use std::collections::HashSet;

use anyhow::{Result, bail};
use mlkiln_graph::Visit;
use mlkiln_plan::Problem;
use mlkiln_tpu::Compiler;
use mlkiln_tpu::verify::Subject;

use crate::project::Project;

/// Targets, each with the pattern for its pieces if one was given.
pub struct Choice {
    wanted: Vec<(String, Option<String>)>,
    all: bool,
}

/// A piece to verify.
pub struct Chosen {
    pub target: String,
    pub subject: Subject,
}

impl Choice {
    pub fn new(project: &Project, words: &[String], all: bool) -> Result<Self> {
        let (file, mut wanted) = (project.planner.file(), Vec::new());
        for word in words.iter().map(|word| word.trim_end_matches('/')) {
            let (name, piece) = word.split_once('/').map_or((word, None), |(n, p)| (n, Some(p)));
            let targets: Vec<_> =
                file.select(&[name])?.into_iter().map(|index| &file.targets()[index]).collect();
            let models = targets.iter().filter(|target| target.kind.name == mlkiln_llm::KIND.name);
            let before = wanted.len();
            wanted.extend(models.map(|target| (target.name().to_owned(), piece.map(String::from))));
            if wanted.len() == before {
                let problem = Problem::new(format_args!("`{name}` is no [llm] target"));
                bail!(problem.help(
                    "a [cnn] target is checked as it is built if it has a `test_input`, and a [c] \
                     target if it has a `check`"
                ));
            }
        }
        Ok(Self { wanted, all })
    }

    pub fn targets(&self) -> Vec<String> {
        self.wanted.iter().map(|(target, _)| target.clone()).collect()
    }

    /// The pieces, each once. The targets must have been built.
    pub fn pieces(&self, compiler: &Compiler) -> Result<Vec<Chosen>> {
        let (mut chosen, mut seen) = (Vec::new(), HashSet::new());
        for (target, pattern) in &self.wanted {
            let subjects = compiler.subjects(target);
            if subjects.is_empty() {
                let problem = Problem::new(format_args!("`{target}` has no bmodel to verify"));
                bail!(problem.help("leave out `only_mlir`"));
            }
            // The last block has a shape of its own: it holds the final norm.
            let is_first_or_last = |name: &str| {
                let mut alike = subjects
                    .iter()
                    .map(Subject::name)
                    .filter(|other| kind_of(other) == kind_of(name));
                alike.next() == Some(name) || alike.next_back() == Some(name)
            };
            let wanted = subjects.iter().filter(|subject| match pattern {
                Some(pattern) => matches(pattern, subject.name()),
                None => self.all || is_first_or_last(subject.name()),
            });
            let wanted: Vec<_> = wanted.cloned().collect();
            if let (Some(pattern), []) = (pattern, &wanted[..]) {
                let problem = Problem::new(format_args!("`{target}` has no piece `{pattern}`"));
                bail!(problem.suggest(pattern, subjects.iter().map(Subject::name)));
            }
            let new = wanted.into_iter().filter(|subject| seen.insert(subject.id()));
            chosen.extend(new.map(|subject| Chosen { target: target.clone(), subject }));
        }
        Ok(chosen)
    }
}

impl Chosen {
    pub fn recompiled<'a>(&self, visits: &'a [Visit]) -> Option<&'a Visit> {
        self.visit(visits, "recompile")
    }

    pub fn emulated<'a>(&self, visits: &'a [Visit]) -> Option<&'a Visit> {
        self.visit(visits, "emulate")
    }

    fn visit<'a>(&self, visits: &'a [Visit], step: &str) -> Option<&'a Visit> {
        let id = format!("{}/{}:{step}", self.target, self.subject.name());
        visits.iter().find(|visit| visit.id.as_str() == id)
    }
}

/// `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    let after = |text, part| str::split_once(text, part).map(|(_, after)| after);
    inner.and_then(|inner| middle.split('*').try_fold(inner, after)).is_some()
}

/// A piece's name without its layer: the same for `block_cache_3_1` and `block_cache_4_1`.
fn kind_of(name: &str) -> String {
    let mut words: Vec<_> = name.split('_').collect();
    if let Some(layer) = words.iter().position(|word| word.parse::<u32>().is_ok()) {
        words[layer] = "N";
    }
    words.join("_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        assert!(matches("block_1", "block_1") && !matches("block_1", "block_10"));
        assert!(matches("block_*", "block_cache_0") && matches("*", "vit"));
        assert!(matches("*cache*_1", "block_cache_1") && !matches("*cache*_1", "block_1"));
        assert!(!matches("vit*t", "vit"));
    }

    #[test]
    fn layers_are_of_one_kind_and_decode_stages_are_not() {
        assert_eq!(kind_of("block_cache_3_1"), kind_of("block_cache_14_1"));
        assert_ne!(kind_of("block_cache_3_1"), kind_of("block_cache_3_2"));
        assert_ne!(kind_of("block_3"), kind_of("block_cache_3"));
    }
}
