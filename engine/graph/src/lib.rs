//! Nodes, keys and the scheduler. This crate knows nothing of models.
//!
//! A [`Node`] says what goes into a piece of work; its key is the digest of that [`Description`].
//! [`build`] runs the nodes whose key no cache holds. It guarantees that a result is stored only
//! if its work succeeded on the inputs that its key names. It cannot see inputs that work reads
//! without declaring or reporting them.

mod attempt;
mod critical_path;
mod description;
mod discovered;
mod finished;
mod graph;
mod history;
mod id;
mod ledger;
mod lookup;
mod node;
mod observed;
mod options;
mod pass;
mod queue;
mod reason;
mod required;
mod run;
mod scheduler;
#[cfg(test)]
mod tests;
mod visit;
mod waiting;
mod worker;

pub use critical_path::critical_path;
pub use description::Description;
pub use finished::Finished;
pub use graph::Graph;
pub use history::{History, Past};
pub use id::{NodeId, NodeRef};
pub use node::{Estimate, Input, Node};
pub use options::{Observer, Options};
pub use reason::Reason;
pub use run::Run;
pub use scheduler::build;
pub use visit::{Failure, Outcome, Status, Visit};
