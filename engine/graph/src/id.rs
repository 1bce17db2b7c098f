//! The two ways to refer to a node: by name for people, and by place for the program.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A place in a [`Graph`](crate::Graph).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeRef(pub(crate) usize);

/// A node's name for people: `TARGET`, `TARGET:STEP` or `TARGET/PIECE:STEP`. It is in no key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeId(Arc<str>);

impl NodeId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The target that the id starts with.
    pub fn target(&self) -> &str {
        self.0.split(['/', ':']).next().unwrap_or_default()
    }

    /// The `PIECE` of `TARGET/PIECE:STEP`, if the id has one.
    pub fn piece(&self) -> Option<&str> {
        self.0.split_once('/')?.1.split(':').next()
    }

    /// The text after the colon, if the id has one.
    pub fn step(&self) -> Option<&str> {
        Some(self.0.split_once(':')?.1)
    }
}

impl<T: Into<Arc<str>>> From<T> for NodeId {
    fn from(id: T) -> Self {
        Self(id.into())
    }
}

impl Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
