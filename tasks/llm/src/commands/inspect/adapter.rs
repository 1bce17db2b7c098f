//! What a target's adapter changes in its model.

use std::collections::BTreeSet;
use std::fmt;

use mlkiln_checkpoint::adapter::WEIGHTS;
use serde::Serialize;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::tensor::Recipe;
use crate::location::Location;

/// An adapter as `inspect` shows it.
#[derive(Serialize)]
pub struct Adaptation {
    /// The value of `adapter`.
    name: String,
    /// The commit that is pinned, if the adapter is on the hub.
    revision: Option<String>,
    /// Unknown if the model's tensors have not been read, or the adapter does not fit them.
    #[serde(flatten)]
    changes: Option<Changes>,
}

#[derive(Default, Serialize)]
struct Changes {
    /// The number of matrices into which a LoRA is merged.
    merged: usize,
    /// The ranks of the LoRAs.
    ranks: BTreeSet<u64>,
    /// The number of tensors that the adapter replaces whole.
    replaced: usize,
}

impl Adaptation {
    /// The adapter at `location`, and what it has made of the model that is `adapted`.
    pub fn of(location: Location, adapted: Option<&Checkpoint>) -> Self {
        let own_file = location.directory.label(WEIGHTS);
        let changes = adapted.map(|model| {
            let mut changes = Changes::default();
            for tensor in model.tensors.values() {
                if let Some(Recipe::Merged(merge)) = tensor.recipe.as_deref() {
                    changes.merged += 1;
                    changes.ranks.extend(merge.a.shape.first());
                } else if *tensor.file == own_file {
                    changes.replaced += 1;
                }
            }
            changes
        });
        Self { name: location.written, revision: location.revision, changes }
    }
}

impl fmt::Display for Adaptation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        let Some(Changes { merged, ranks, replaced }) = &self.changes else { return Ok(()) };
        if *merged > 0 {
            let ranks: Vec<_> = ranks.iter().map(u64::to_string).collect();
            write!(f, "; merged into {merged} of the tensors, with rank {}", ranks.join(" or "))?;
        }
        if *replaced > 0 {
            write!(f, "; replaces {replaced} of the tensors")?;
        }
        Ok(())
    }
}
