//! The sizes that an estimate counts in.

/// The bytes of an activation, and of a weight that is not quantised.
pub const HALF: f64 = 2.0;
/// The bytes of a token id, a position or a logit.
pub const WORD: f64 = 4.0;
/// The compiler starts each tensor, and each section of a bmodel, at a multiple of this.
pub const PAGE: f64 = 4096.0;

/// `bytes`, rounded up to whole pages.
pub fn paged(bytes: f64) -> f64 {
    (bytes / PAGE).ceil() * PAGE
}
