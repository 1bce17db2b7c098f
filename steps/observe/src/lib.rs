//! Results that are used only while the files that their job read outside its folder are unchanged.
//!
//! A node is [declared](declare) while planning, and its work runs the job with [`execute`].
//! docs/observing.md says what is seen and what is not.

mod execute;
mod label;
mod machine;

pub use execute::{declare, execute, execute_unconfined, report_links};
pub use machine::Machine;
