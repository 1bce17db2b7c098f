//! The quantised matrices of a GGUF file in a mode of the chip.
//!
//! The chip holds a group as integers times one scale. A matrix whose blocks are just that, in no more
//! bits than the mode has, is moved: it appears as a pre-quantised one. Any other is decoded, and the
//! compiler quantises it again.

use std::collections::{BTreeMap, BTreeSet};

use mlkiln_gguf::Kind;
use mlkiln_tpu::{Chip, Quantize};

use crate::checkpoint::tensor::{BlockPart, Recipe};
use crate::checkpoint::{Checkpoint, Dtype, Tensor};
use crate::native::family::Family;
use crate::native::packing::{Format, Packing};
use crate::native::pieces::Piece;
use crate::native::values::Values;

/// The inputs that share a scale in the blocks that can be moved.
pub const GROUP: u64 = 32;

/// Stores each matrix that can be moved as compressed-tensors would, and gives that packing.
pub fn move_matrices(
    checkpoint: &mut Checkpoint,
    family: &Family,
    mode: Quantize,
    chip: Chip,
) -> Option<Packing> {
    let bits = u64::from(mode.weight_bits().filter(|_| mode.has_groups())?);
    let format = Format::Compressed { symmetric: true };
    let packing = Packing { format, bits, group: GROUP, symmetric: true };
    let mut moved = Vec::new();
    checkpoint.tensors.retain(|name, tensor| {
        let (Some(path), Some(&Recipe::Blocks(blocks, _)), &[outputs, inputs]) =
            (name.strip_suffix("_proj.weight"), tensor.recipe.as_deref(), &tensor.shape[..])
        else {
            return true;
        };
        // bm1690 runs the MLP as one operation, which takes floats from such a model.
        let is_fused = chip == Chip::Bm1690 && path.contains(".mlp.");
        let fits = blocks.kind.signed_bits().is_some_and(|own| own <= bits) && outputs % 8 == 0;
        if !fits || is_fused || !path.starts_with(family.layers) {
            return true;
        }
        for ((ending, shape), dtype, part) in [
            (packing.stored_values(outputs, inputs), Dtype::I32, BlockPart::Codes(bits)),
            (packing.stored_scales(outputs, inputs), Dtype::F16, BlockPart::Scales),
        ] {
            let recipe = Some(Recipe::Blocks(blocks, part).into());
            let array = Tensor { dtype, shape: shape.to_vec(), recipe, ..tensor.clone() };
            moved.push((format!("{path}_proj.{ending}"), array));
        }
        false
    });
    checkpoint.tensors.extend(moved);
    Some(packing)
}

/// Which quantised matrices the `pieces` quantise again, in a sentence.
pub fn describe_quantised_again(pieces: &[Piece]) -> Option<String> {
    let mut layers = BTreeMap::<(Kind, &str), BTreeSet<u64>>::new();
    for piece in pieces.iter().filter(|piece| piece.deploy.quantize.has_groups()) {
        for weight in &piece.net.weights {
            if let Values::Tensor(tensor) | Values::Transposed(tensor) = &weight.values
                && let Some(kind) = tensor.quantised_as()
                && let ["blk", layer, module, _] = tensor.name.split('.').collect::<Vec<_>>()[..]
            {
                layers.entry((kind, module)).or_default().extend(layer.parse::<u64>());
            }
        }
    }
    let count: usize = layers.values().map(BTreeSet::len).sum();
    let mut modules = BTreeMap::<(Kind, String), Vec<&str>>::new();
    for ((kind, module), layers) in layers {
        modules.entry((kind, runs(&layers))).or_default().push(module);
    }
    let lines = modules.into_iter().map(|((kind, layers), modules)| {
        format!("\n  {kind:?}: {} of blk {layers}", modules.join(", "))
    });
    (count > 0).then(|| {
        let lines: String = lines.collect();
        format!("{count} matrices are quantised again, which adds to their error, since the chip cannot take their blocks as they are:{lines}")
    })
}

/// Numbers as `0-3, 7`.
fn runs(numbers: &BTreeSet<u64>) -> String {
    let numbers: Vec<_> = numbers.iter().collect();
    let run = |run: &[&u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| **a + 1 == **b).map(run).collect::<Vec<_>>().join(", ")
}
