//! A kind's part of the commands that not every kind has.

/// What a kind can do besides being built.
#[derive(Debug)]
pub struct Commands {}

impl Commands {
    /// For a kind that can only be built.
    pub const NONE: Self = Self {};
}
