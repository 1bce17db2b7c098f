//! One thing that a project can build.

use crate::kind::Kind;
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
}

impl Target {
    /// The target's name, which is also that of its folder in `out/`.
    pub fn name(&self) -> &str {
        self.settings.name()
    }
}
