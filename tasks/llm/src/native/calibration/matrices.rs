//! Which matrices of a piece the compiler quantises, and how.

use std::fmt;

use mlkiln_calibrate::Format;
use mlkiln_tpu::pack::{Scheme, Spread};
use mlkiln_tpu::{DType, Quantize};

use crate::native::nets::Model;
use crate::native::pieces::Piece;
use crate::native::values::Values;

/// A float matrix that becomes codes.
pub struct QuantizedMatrix {
    /// The name of its weight in the module.
    pub name: String,
    pub inputs: usize,
    pub outputs: usize,
    /// How many of the outputs become codes. Any after those stay in 16 bits.
    pub quantized: usize,
    pub format: Format,
}

/// The matrices of `piece` that get codes.
pub fn of(model: Model, piece: &Piece) -> Vec<QuantizedMatrix> {
    let deploy = &piece.deploy;
    let Some(bits) = deploy.quantize.weight_bits() else { return Vec::new() };
    let scales =
        if deploy.quantize.half() == Some(Quantize::F16) { DType::F16 } else { DType::Bf16 };
    let (lanes, group) = (model.options.lanes() as usize, deploy.q_group_size as usize);
    let spread = match (group, bits, deploy.q_symmetric) {
        (0, 8, _) => Spread::Signed,
        (1.., _, true) => Spread::Symmetric,
        _ => Spread::Asymmetric,
    };
    // The right side of each product is declared transposed. So is that of a fused MLP, which the
    // compiler leaves in 16 bits.
    let is_fused = |name: &str| model.fuses_mlp() && name.contains(model.config.family.down);
    let weights = piece.net.weights.iter().filter(|weight| !is_fused(&weight.name));
    let matrices =
        weights.filter(|weight| matches!(weight.values, Values::Transposed(_))).map(|weight| {
            let [inputs, outputs] = [0, 1].map(|axis| weight.shape[axis] as usize);
            let is_whole = group == 0 || outputs.is_multiple_of(lanes);
            let left_over = if is_whole { 0 } else { outputs % (lanes * deploy.num_core as usize) };
            let scheme = Scheme { bits, group: if group == 0 { inputs } else { group }, spread };
            let (name, quantized) = (weight.name.clone(), outputs - left_over);
            QuantizedMatrix { name, inputs, outputs, quantized, format: Format { scheme, scales } }
        });
    let can_be_packed = |matrix: &QuantizedMatrix| {
        let group = matrix.format.scheme.group;
        matrix.quantized > 0
            && matrix.inputs.is_multiple_of(group)
            && matrix.inputs.is_multiple_of(2)
    };
    matrices.filter(can_be_packed).collect()
}

/// All but the name, for keys and explanations.
impl fmt::Display for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { inputs, quantized, format: Format { scheme, scales }, .. } = self;
        let Scheme { bits, group, spread } = scheme;
        write!(
            f,
            "{quantized}x{inputs} in {bits} bits, {spread:?} groups of {group}, {scales:?} scales"
        )
    }
}
