//! Why a node has to run.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::description::NOT_REUSABLE;
use crate::{Description, NodeId};

/// One cause of a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// This project has not built the node before.
    New,
    /// Nothing changed, but the last run failed or was interrupted.
    Unfinished,
    /// Nothing changed, but the result has left the cache.
    Evicted,
    /// Nothing changed, but the stored result failed its check.
    Damaged,
    /// A file of the stored result was needed, and was missing or damaged.
    BlobLost,
    /// The kind of work, or mlkiln's code for it, is another one.
    Logic,
    /// A command, variable or script of its jobs is another one, though no setting or input is.
    Job,
    /// A setting has another value. `None` is "not used".
    Setting {
        /// The setting's name.
        name: Arc<str>,
        /// The value before.
        old: Option<Arc<str>>,
        /// The value now.
        new: Option<Arc<str>>,
    },
    /// The input with this label has other content.
    InputChanged(Arc<str>),
    /// The input with this label is new.
    InputAdded(Arc<str>),
    /// The input with this label is gone.
    InputRemoved(Arc<str>),
    /// The same inputs come in another order.
    InputsReordered,
    /// The sandbox is on, and the stored result was made without it.
    Unconfined,
    /// What the last run read is not wholly known, for this reason.
    NotReusable(Arc<str>),
    /// The node's key is not known until this node has run. It may still turn out to be cached.
    Awaits(NodeId),
    /// The node runs in every build.
    Uncached,
}

impl Reason {
    /// How two descriptions differ. It is empty only if they have the same key.
    pub fn between(old: &Description, new: &Description) -> Vec<Self> {
        let mut reasons = Vec::new();
        if old.kind != new.kind {
            return vec![Self::Logic];
        }
        if old.logic != new.logic {
            reasons.push(Self::Logic);
        }
        for (name, old, new) in differences(&old.settings, &new.settings) {
            reasons.push(Self::Setting { name, old: old.cloned(), new: new.cloned() });
        }
        if let Some(why) = old.reads.first().and_then(|(label, _)| label.strip_prefix(NOT_REUSABLE))
        {
            reasons.push(Self::NotReusable(why.into()));
        }
        // What only one of two runs read is an effect of some other change.
        let reads = differences(&old.reads, &new.reads).filter(|(_, a, b)| a.and(*b).is_some());
        for (label, old, new) in differences(&old.inputs, &new.inputs).chain(reads) {
            reasons.push(match (old.copied().flatten(), new.copied().flatten()) {
                (Some(_), Some(_)) => Self::InputChanged(label),
                (None, Some(_)) => Self::InputAdded(label),
                (Some(_), None) => Self::InputRemoved(label),
                (None, None) => Self::InputChanged(format!("the search for {label}").into()),
            });
        }
        if reasons.is_empty() && old != new && old.key() != new.key() {
            reasons.push(if old.jobs == new.jobs { Self::InputsReordered } else { Self::Job });
        }
        reasons
    }

    /// The first few of `reasons`, on one line.
    pub fn summary(reasons: &[Self]) -> String {
        let (shown, rest) = reasons.split_at(reasons.len().min(3));
        let more = (!rest.is_empty()).then(|| format!("{} more", rest.len()));
        shown.iter().map(Self::to_string).chain(more).collect::<Vec<_>>().join(", ")
    }
}

type Difference<'a, T> = (Arc<str>, Option<&'a T>, Option<&'a T>);

fn differences<'a, T: PartialEq>(
    old: &'a [(Arc<str>, T)],
    new: &'a [(Arc<str>, T)],
) -> impl Iterator<Item = Difference<'a, T>> {
    let mut both = BTreeMap::<_, (Option<&T>, Option<&T>)>::new();
    old.iter().for_each(|(name, value)| both.entry(name).or_default().0 = Some(value));
    new.iter().for_each(|(name, value)| both.entry(name).or_default().1 = Some(value));
    let changed = both.into_iter().filter(|(_, (old, new))| old != new);
    changed.map(|(name, (old, new))| (name.clone(), old, new))
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::New => f.write_str("never built"),
            Self::Unfinished => f.write_str("its last run did not finish"),
            Self::Evicted => f.write_str("evicted from the cache"),
            Self::Damaged => f.write_str("its cached result was damaged"),
            Self::BlobLost => f.write_str("a cached file of it was missing or damaged"),
            Self::Logic => f.write_str("mlkiln's code for this step changed"),
            Self::Job => f.write_str("the commands of this step changed"),
            Self::Setting { name, old, new } => {
                let [old, new] = [old, new].map(|value| value.as_deref().unwrap_or("(not set)"));
                write!(f, "{name} {old} -> {new}")
            }
            Self::InputChanged(label) => write!(f, "{label} changed"),
            Self::InputAdded(label) => write!(f, "{label} added"),
            Self::InputRemoved(label) => write!(f, "{label} removed"),
            Self::InputsReordered => f.write_str("its inputs come in another order"),
            Self::Unconfined => f.write_str("its cached result was made without --sandbox"),
            Self::NotReusable(why) => write!(f, "its last result cannot be reused: {why}"),
            Self::Uncached => f.write_str("it has `cache = false`"),
            Self::Awaits(id) => write!(f, "depends on {id}"),
        }
    }
}
