//! Samples, their labels, and the figures that are measured on them.
//!
//! A kind says how to get the [`Score`]s of some samples from its built model. An [`Evaluation`]
//! does the rest: it divides the dataset among such nodes, joins their scores with the labels into
//! a [`Report`], and holds that against the limits.
//!
//! ```text
//! :scores (one for each 256 samples) -> :eval -> :gate
//! ```
//!
//! So other labels score nothing again, and another limit measures nothing again.

mod command;
mod evaluation;
mod labels;
mod list;
mod location;
mod report;
mod samples;
pub mod script;
mod text;

mlkiln_logic::include_digests!();

pub use command::{eval_flags, measure_each, plan_producers, run_eval};
pub use evaluation::{EVAL, Evaluation, Execution, gate, limits};
pub use location::Location;
pub use report::{Report, SCORES, Score};
pub use samples::{Sample, Samples, spread};
