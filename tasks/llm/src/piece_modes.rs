//! `quantize_pieces`: which layers, and whether lm_head, have a mode of their own.
//!
//! An exact name beats a pattern, and a pattern beats one that matches all its pieces and more. The
//! order in which they are written never counts, as a TOML table has none.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use globset::{Glob, GlobMatcher};
use mlkiln_plan::{Problem, Settings};
use mlkiln_tpu::Quantize;

const KEY: &str = "quantize_pieces";
const LM_HEAD: &str = "lm_head";

/// A range of layers ends here at the latest, which is far past any model's last.
const LAST_LAYER: u64 = 999;

/// The entries of `quantize_pieces`, as they are written.
#[derive(Clone, Debug, Default)]
pub struct PieceModes(Vec<Rule>);

/// One entry of `quantize_pieces`.
#[derive(Clone, Debug)]
pub struct Rule {
    pub mode: Quantize,
    /// The name or pattern as it is written.
    name: String,
    pattern: GlobMatcher,
    /// The whole table, which knows where each entry is written.
    table: Settings,
}

/// The rule for each layer of one model, and after those for its lm_head.
pub struct Modes<'a>(Vec<Option<&'a Rule>>);

impl PieceModes {
    /// Reads a target's `quantize_pieces`.
    pub fn read(settings: &Settings) -> Result<Self> {
        let Some(table) = settings.table(KEY) else { return Ok(Self::default()) };
        let rule = |(name, mode): (&str, String)| {
            let glob = Glob::new(&with_range_spelled_out(name)).map_err(|error| {
                let message = format_args!("`{name}` is no pattern: {}", error.kind());
                let problem = table.problem(name, message);
                problem.help("name pieces as in `lm_head`, `block_3` or `block_[0-3]`")
            })?;
            let (name, pattern) = (name.to_owned(), glob.compile_matcher());
            Ok(Rule { mode: mode.parse()?, name, pattern, table: table.clone() })
        };
        settings.text_pairs(KEY).into_iter().map(rule).collect::<Result<_>>().map(Self)
    }

    /// Whether no piece is named.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The modes of a model with so many layers. Fails on a rule that matches none of its pieces, and
    /// on two that disagree about a piece unless one of them is the narrower.
    pub fn resolve(&self, layers: u64) -> Result<Modes<'_>> {
        let blocks = (0..layers).map(|layer| format!("block_{layer}"));
        let names: Vec<_> = blocks.chain([LM_HEAD.to_owned()]).collect();
        let mut reaches = Vec::new();
        for rule in &self.0 {
            let reach: BTreeSet<_> =
                names.iter().filter(|name| rule.pattern.is_match(name)).collect();
            if reach.is_empty() {
                bail!(rule.matches_nothing(layers));
            }
            reaches.push((rule, reach));
        }
        reaches.sort_by_key(|(rule, reach)| (reach.len(), !reach.contains(&rule.name)));

        let rule_for = |name: &String| {
            let mut matching = reaches.iter().filter(|(_, reach)| reach.contains(name));
            let Some((narrowest, within)) = matching.next() else { return Ok(None) };
            let is_rival = |(rule, reach): &&(&Rule, BTreeSet<_>)| {
                rule.mode != narrowest.mode && (reach == within || !reach.is_superset(within))
            };
            if let Some((rival, _)) = matching.find(is_rival).filter(|_| narrowest.name != *name) {
                let problem = rival.problem(format_args!(
                    "`{}` and `{}` give {name} different modes",
                    narrowest.name, rival.name
                ));
                bail!(problem.help(format_args!("add `{name}` itself, which beats any pattern")));
            }
            Ok(Some(*narrowest))
        };
        names.iter().map(rule_for).collect::<Result<_>>().map(Modes)
    }
}

/// `pattern` with a range such as `[8-10]` as `{8,9,10}`. To a glob, brackets hold single characters,
/// so `[10-20]` would be the layers 0, 1 and 2.
fn with_range_spelled_out(pattern: &str) -> String {
    let spelled_out = || {
        let (before, rest) = pattern.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let layers = first.trim().parse().ok()?..=LAST_LAYER.min(last.trim().parse().ok()?);
        let layers: Vec<_> = layers.map(|layer: u64| layer.to_string()).collect();
        Some(format!("{before}{{{}}}{after}", layers.join(",")))
    };
    spelled_out().unwrap_or_else(|| pattern.to_owned())
}

impl Rule {
    /// A problem that points at this entry.
    pub fn problem(&self, message: impl std::fmt::Display) -> Problem {
        self.table.problem(&self.name, message)
    }

    fn matches_nothing(&self, layers: u64) -> Problem {
        let name = &self.name;
        let problem = self.problem(format_args!("`{name}` in `{KEY}` matches no piece"));
        let number = name.split('_').find_map(|word| word.parse::<u64>().ok());
        match number.filter(|&layer| layer < layers) {
            Some(layer) => problem
                .help(format_args!("write `block_{layer}`, which covers all nets of a layer")),
            None if name.starts_with("embedding") => {
                problem.help("the embedding is a table that is looked up, and stays in 16 bits")
            }
            None => problem.help(format_args!(
                "the pieces with a mode are `{LM_HEAD}`, and `block_0` to `block_{}`",
                layers.saturating_sub(1)
            )),
        }
    }
}

impl<'a> Modes<'a> {
    /// The rule for all nets of a layer. Without one, they have the target's mode.
    pub fn block(&self, layer: u64) -> Option<&'a Rule> {
        self.0[layer as usize]
    }

    /// The rule for lm_head. Without one, it has 16 bits.
    pub fn lm_head(&self) -> Option<&'a Rule> {
        self.0.last().copied().flatten()
    }
}
