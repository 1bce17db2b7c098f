//! How a coefficient section is divided: into blobs, and between the nodes that pack it.
//!
//! A block's section ends with its rotary tables, and only they depend on the context length. The
//! `:weights` node packs all before them, so every length shares it. A piece's own node adds them.

use mlkiln_cache::Digest;
use serde::{Deserialize, Serialize};

use super::layout::{Layout, Slot};
use crate::module::DeclaredWeight;
use crate::section::{Location, blob_boundaries};

/// The division of the sections of one template.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Division {
    /// The offsets at which a new blob starts.
    pub boundaries: Vec<u64>,
    /// The length in bytes of what the `:weights` node packs. The tables follow it.
    pub shared_size: u64,
    /// The indices of the weights that the `:weights` node does not read.
    pub tables: Vec<usize>,
    /// Stands for all that the `:weights` node reads besides the values of the weights.
    pub shared_layout: Digest,
}

impl Division {
    /// The division of a section with this `layout`, whose tensors lie at `locations`.
    pub fn of(
        layout: &Layout,
        constants: &[u8],
        locations: &[Location],
        weights: &[DeclaredWeight],
    ) -> Self {
        // An embedding is a table too, but there is nothing before it to share.
        let last_other = locations.iter().rposition(|location| !location.is_lookup_table());
        let first_table = last_other.and_then(|index| locations.get(index + 1));
        let shared_size = first_table.map_or(layout.size, |table| table.offset);
        let (shared, own): (Vec<_>, Vec<_>) =
            layout.slots.iter().partition(|slot| slot.offset < shared_size);
        let reads = |slots: &[&Slot], index: usize| {
            slots.iter().flat_map(|slot| slot.fill.parts()).any(|part| part.weight == index)
        };
        let (tables, others): (Vec<_>, Vec<_>) =
            (0..weights.len()).partition(|&index| reads(&own, index) && !reads(&shared, index));

        let boundaries = blob_boundaries(locations);
        let shared_boundaries = &boundaries[..boundaries.partition_point(|&at| at < shared_size)];
        let declared = others.into_iter().map(|index| (index, &weights[index]));
        let declared: Vec<_> = declared
            .map(|(index, weight)| (index, weight.matrix(), weight.dtype, weight.is_probed()))
            .collect();
        let read = (shared, shared_size, shared_boundaries, Digest::of(constants), declared);
        let shared_layout = Digest::of_value("layout", &read);
        Self { boundaries, shared_size, tables, shared_layout }
    }
}
