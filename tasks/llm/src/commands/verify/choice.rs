//! Which pieces a command line asks to verify.

use std::collections::HashSet;

use anyhow::{Result, bail};
use globset::{Glob, GlobMatcher};
use mlkiln_graph::Visit;
use mlkiln_plan::commands::Selected;
use mlkiln_plan::{BuildFile, Problem};
use mlkiln_tpu::Compiler;
use mlkiln_tpu::verify::Subject;

use crate::assemble::layer_of;

/// Targets, each with the pattern for its pieces if one was given.
pub struct Choice {
    wanted: Vec<(String, Option<GlobMatcher>)>,
    /// Whether a target without a pattern stands for all its pieces, and not for a sample.
    all: bool,
}

/// A piece to verify.
pub struct Chosen {
    pub target: String,
    pub subject: Subject,
}

impl Choice {
    pub fn new(file: &BuildFile, selected: &[Selected], all: bool) -> Result<Self> {
        let mut wanted = Vec::new();
        for Selected { target, pieces } in selected {
            let pattern = pieces.as_deref().map(matcher).transpose()?;
            wanted.push((file.targets()[*target].name().to_owned(), pattern));
        }
        Ok(Self { wanted, all })
    }

    pub fn targets(&self) -> Vec<String> {
        self.wanted.iter().map(|(target, _)| target.clone()).collect()
    }

    /// The pieces, each once. The targets must have been built.
    pub fn pieces(&self, compiler: &Compiler) -> Result<Vec<Chosen>> {
        let mut chosen = Vec::new();
        let mut seen = HashSet::new();
        for (target, pattern) in &self.wanted {
            let subjects = compiler.subjects(target);
            if subjects.is_empty() {
                let problem = Problem::new(format_args!("`{target}` has no bmodel to verify"));
                bail!(problem.help("leave out `only_mlir`"));
            }
            // The last block has a shape of its own: it holds the final norm.
            let is_first_or_last = |name: &str| {
                let names = subjects.iter().map(Subject::name);
                let alike = names.filter(|other| kind_of(other) == kind_of(name)).map(layer_of);
                [alike.clone().min(), alike.max()].contains(&Some(layer_of(name)))
            };
            let wanted = subjects.iter().filter(|subject| match pattern {
                Some(pattern) => pattern.is_match(subject.name()),
                None => self.all || is_first_or_last(subject.name()),
            });
            let wanted: Vec<_> = wanted.cloned().collect();
            if let (Some(pattern), []) = (pattern, &wanted[..]) {
                let pattern = pattern.glob().glob();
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
    /// What became of the node that compiles the piece again.
    pub fn recompiled<'a>(&self, visits: &'a [Visit]) -> Option<&'a Visit> {
        self.visit(visits, "recompile")
    }

    /// What became of the node that runs the piece on the emulator.
    pub fn emulated<'a>(&self, visits: &'a [Visit]) -> Option<&'a Visit> {
        self.visit(visits, "emulate")
    }

    fn visit<'a>(&self, visits: &'a [Visit], step: &str) -> Option<&'a Visit> {
        let id = format!("{}/{}:{step}", self.target, self.subject.name());
        visits.iter().find(|visit| visit.id.as_str() == id)
    }
}

fn matcher(pattern: &str) -> Result<GlobMatcher, Problem> {
    let glob = Glob::new(pattern).map_err(|error| {
        Problem::new(format_args!("`{pattern}` is no pattern: {}", error.kind()))
            .help("name pieces as in `block_3`, `block_cache_*` or `block_[0-3]`")
    })?;
    Ok(glob.compile_matcher())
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
    fn a_pattern_matches_whole_names() {
        let matches = |pattern, name| matcher(pattern).unwrap().is_match(name);
        assert!(matches("block_1", "block_1") && !matches("block_1", "block_10"));
        assert!(matches("block_*", "block_cache_0") && matches("*", "vit"));
        assert!(matches("*cache*_1", "block_cache_1") && !matches("*cache*_1", "block_1"));
        assert!(!matches("vit*t", "vit"));
        assert!(matches("block_[0-3]", "block_2") && !matches("block_[0-3]", "block_4"));
        assert!(matcher("block_[0").is_err());
    }

    #[test]
    fn layers_are_of_one_kind_and_decode_stages_are_not() {
        assert_eq!(kind_of("block_cache_3_1"), kind_of("block_cache_14_1"));
        assert_ne!(kind_of("block_cache_3_1"), kind_of("block_cache_3_2"));
        assert_ne!(kind_of("block_3"), kind_of("block_cache_3"));
    }
}
