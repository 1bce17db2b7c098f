//! One thing that a project can build.

use crate::kind::Kind;
use crate::problem::Problem;
use crate::settings::Settings;

/// Something to build: a table, a variant or a combination.
#[derive(Debug)]
pub struct Target {
    /// The `KIND` of its table `[KIND.NAME]`.
    pub kind: &'static Kind,
    /// The target's settings, with defaults and overrides applied.
    pub settings: Settings,
    /// The keys of its matrix, whose values are in its name.
    pub(crate) axes: Vec<String>,
    /// A mistake that counts only if the target is built, such as a variable that the caller lacks.
    pub(crate) problem: Option<Box<Problem>>,
}

impl Target {
    /// The target's name, which is also that of its folder in `out/`.
    pub fn name(&self) -> &str {
        self.settings.name()
    }

    /// Whether a command that names no target takes this one.
    pub fn is_default(&self) -> bool {
        !self.settings.has("default") || self.settings.flag("default")
    }

    /// Fails if a `${NAME}` in its paths could not be filled in.
    pub fn ensure_filled_in(&self) -> Result<(), Problem> {
        self.problem.as_deref().cloned().map_or(Ok(()), Err)
    }
}
