//! What a kind of target gives to mlkiln.

use anyhow::Result;

use crate::commands::Commands;
use crate::planned::Planned;
use crate::planner::Planner;
use crate::setting::Setting;
use crate::settings::Settings;

/// A kind of target, such as `llm` in `[llm.NAME]`.
///
/// A target refers to its kind, whose functions take the planner, which holds the targets. That is
/// the one circle among this crate's modules, and it consists of types alone.
#[derive(Debug)]
pub struct Kind {
    /// The name in Build.toml.
    pub name: &'static str,
    /// What the kind builds, in one sentence.
    pub about: &'static str,
    /// The keys that its targets may have, besides those of every kind, such as `timeout`.
    pub keys: &'static [Setting],
    /// Adds a target's nodes to the graph, and says which outputs are the target's. It checks all
    /// that can be checked, and runs in every build, so it must be quick when nothing has changed.
    /// Each node's id starts with [`Settings::name`]. It is called again if it asked for the
    /// [output](Planner::output_of) of a target that was not planned yet.
    pub plan: fn(&Planner, &Settings) -> Result<Planned>,
    /// The kind's part of commands such as `run` and `verify`.
    pub commands: Commands,
}
