//! How a project differs from a git revision of it, and which targets that reaches.
//!
//! Both sides are planned and nothing runs. What differs is known from the plans alone, so the
//! answer is the same with an empty cache; a cache only adds the outputs and figures of each side.

mod change;
mod checkout;
mod compare;
mod side;

pub use change::{Change, TargetChange, Verdict};
pub use compare::{Base, Comparison};
pub use side::{BuiltFile, Results};
