//! What the vision tower of a model takes. It is in 16 bits whatever the mode.

use super::units::{HALF, WORD, paged};
use crate::native::{Design, Tower};

/// A tower for images of so many patches.
#[derive(Clone, Copy)]
pub struct Vit<'a> {
    pub tower: &'a Tower,
    pub patches: f64,
    /// The width of the tokens that it gives.
    pub output: f64,
}

impl Vit<'_> {
    /// The inputs and the outputs of each matrix of a layer.
    pub fn matrices(&self) -> impl Iterator<Item = [f64; 2]> {
        let [hidden, ffn] = [self.tower.hidden, self.tower.ffn].map(|size| size as f64);
        let gate = self.is_gated().then_some([hidden, ffn]);
        [[hidden; 2]; 4].into_iter().chain([[hidden, ffn], [ffn, hidden]]).chain(gate)
    }

    /// The bytes of its weights.
    pub fn weights(&self) -> f64 {
        let tower = self.tower;
        let hidden = tower.hidden as f64;
        let joined = hidden * tower.patches_per_token as f64;
        let linear =
            |[inputs, outputs]: [f64; 2]| paged(inputs * outputs * HALF) + paged(outputs * HALF);
        // A layer norm has a bias.
        let norm = paged(hidden * HALF) * if tower.design == Design::Qwen3 { 2.0 } else { 1.0 };
        let layer = 2.0 * norm + self.matrices().map(linear).sum::<f64>();
        let merger = norm + linear([joined, joined]) + linear([joined, self.output]);
        let rotary = 2.0 * paged(self.patches * (tower.head_dim() / 4) as f64 * HALF);
        linear([tower.patch_width() as f64, hidden])
            + paged(tower.learnt_positions as f64 * hidden * HALF)
            + rotary
            + tower.depth as f64 * layer
            + self.results() * merger
    }

    /// The bytes of its inputs, its results, and the values that are alive at once.
    pub fn working(&self, is_dynamic: bool) -> f64 {
        let tower = self.tower;
        let values = |width: u64, size: f64| paged(self.patches * width as f64 * size);
        let masks = match tower.design {
            Design::Qwen2_5 => 2.0,
            Design::Qwen3 => f64::from(!is_dynamic),
        };
        let tokens = self.patches / tower.patches_per_token as f64;
        let inner = if self.is_gated() { 3.0 } else { 2.0 };
        // A mask comes in float32, and is then held in 16 bits.
        masks * values(self.patches as u64, WORD + HALF)
            + values(tower.patch_width(), WORD)
            + 4.0 * values(tower.hidden, HALF)
            + inner * values(tower.ffn, HALF)
            + self.results() * paged(tokens * self.output * HALF)
    }

    /// Whether the MLP has a gate.
    fn is_gated(&self) -> bool {
        self.tower.design == Design::Qwen2_5
    }

    /// How many sets of tokens it gives.
    fn results(&self) -> f64 {
        1.0 + self.tower.tapped_layers().count() as f64
    }
}
