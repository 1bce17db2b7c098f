//! The cosines and sines with which a block turns its queries and keys.
//!
//! In a vision model each frequency follows one of the three axes of a token's position. The table is
//! looked up for all three, and the right entries are then picked out.

use super::builder::Builder;
use crate::native::family::Design;
use crate::native::mlir::Value;
use crate::native::tower::{POSITION_AXES, Tower};
use crate::native::values::Values;

impl Builder<'_> {
    /// The cosines and the sines at `positions`, with a head's width for each token.
    pub(super) fn angles(&mut self, positions: &Value) -> [Value; 2] {
        let (config, rows) = (self.model.config, self.model.options.seq_length);
        let mut places = None;
        [("rotary_cos", Values::Cosines), ("rotary_sin", Values::Sines)].map(|(name, values)| {
            let width = config.rotary.width();
            let table = self.weight(&format!("{name}.weight"), &[rows, 1, width], values, "");
            let found = self.module.gather(name, &table, positions);
            match &config.tower {
                None => found,
                Some(tower) if tower.design == Design::Qwen3 => {
                    self.interleaved(name, &found, tower, &mut places)
                }
                Some(tower) => self.sectioned(name, &found, tower),
            }
        })
    }

    /// The first frequencies follow the time, the next the row, and the last the column.
    fn sectioned(&mut self, name: &str, found: &Value, tower: &Tower) -> Value {
        let (tokens, mut start) = (found.shape[1], 0);
        let parts = [(0, "t"), (1, "h"), (2, "w")].map(|(axis, letter)| {
            let from = [axis, 0, 0, start];
            start += tower.sections[axis as usize];
            let name = format!("{name}.slice.{letter}");
            self.module.slice(&name, found, from, [axis + 1, tokens, 1, start])
        });
        let joined = self.module.join(&format!("{name}.concat"), &parts.each_ref());
        self.module.twice(&format!("{name}.tile"), &joined)
    }

    /// The frequencies follow the time, the row and the column in turn. Cosines and sines share the
    /// weight `places`, which the first call makes.
    fn interleaved(
        &mut self,
        name: &str,
        found: &Value,
        tower: &Tower,
        places: &mut Option<Value>,
    ) -> Value {
        let (tokens, pairs) = (found.shape[1], found.width());
        let turned = self.module.swap_second_and_last(&format!("{name}.permute"), found);
        let entries = POSITION_AXES * pairs;
        let listed = self.module.op(
            "Reshape",
            &format!("{name}.reshape"),
            &[&turned],
            &format!("shape = [{entries}, 1, -1]"),
            &[entries, 1, tokens],
        );
        let places = places.get_or_insert_with(|| self.picked_entries(tower, pairs));
        let picked = self.module.gather(&format!("{name}.gather"), &listed, places);
        self.module.swap_second_and_last(&format!("{name}.permute2"), &picked)
    }

    /// The weight that lists a head's entries among those of all three axes, each with so many `pairs`.
    fn picked_entries(&mut self, tower: &Tower, pairs: u64) -> Value {
        let entry = |pair: u64| {
            let axis = pair % POSITION_AXES;
            let is_dealt = pair / POSITION_AXES < tower.sections[axis as usize];
            (if is_dealt { axis * pairs + pair } else { pair }) as f32
        };
        let places = Values::Listed((0..pairs).chain(0..pairs).map(entry).collect());
        self.weight("mrope_interleave_idx", &[1, 2 * pairs], places, "")
    }
}
