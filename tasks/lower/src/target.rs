//! The settings of a `[lower.NAME]`, read and checked.

use anyhow::{Context, Result};
use mlkiln_import::Model;
use mlkiln_import::lowering::{Destination, OnnxOperators, Passes, Stage};
use mlkiln_plan::{Planner, Settings};

use crate::passes::read_passes;

/// What one target asks for.
pub struct Target {
    pub model: Model,
    pub operators: OnnxOperators,
    pub destination: Destination,
    pub passes: Passes,
    /// The stage whose IR is the main output.
    pub until: Stage,
    /// The stages whose IR is delivered besides.
    pub emit: Vec<Stage>,
}

impl Target {
    pub fn read(planner: &Planner, settings: &Settings) -> Result<Self> {
        let stage = |key: &str, written: &str, last: Stage| {
            Stage::named(written).filter(|stage| *stage <= last).ok_or_else(|| {
                let message =
                    format!("this target has no stage `{written}`: it ends with `{last}`");
                settings.item_problem(key, written, message)
            })
        };
        let destination =
            settings.text("to").and_then(Destination::named).context("`to` is required")?;
        let last = destination.last_stage();
        let until = settings.text("until").map_or(Ok(last), |name| stage("until", name, last))?;
        let emit = settings.texts("emit").into_iter().map(|name| stage("emit", name, until));
        Ok(Self {
            destination,
            until,
            emit: emit.collect::<Result<_, _>>()?,
            passes: read_passes(settings, last)?,
            operators: match settings.flag("rewrite") {
                true => OnnxOperators::Rewrite,
                false => OnnxOperators::Keep,
            },
            model: Model::find(planner, settings)?,
        })
    }
}
