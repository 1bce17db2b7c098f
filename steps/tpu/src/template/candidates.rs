//! The forms in which the compiler is known to store a weight. A new layout is a new entry here.

use crate::chip::Quantize;
use crate::deploy::Deploy;
use crate::dtype::DType;
use crate::pack::layout::{EncodedWeight, Encoding, Fill};
use crate::pack::{Scheme, Spread};
use crate::tensor::Tensor;

/// The lane counts of the chips, and some to spare.
const LANES: [usize; 6] = [64, 32, 16, 8, 4, 1];
/// With a scale for a whole row, the compiler repeats it for groups of this size.
const FALLBACK_GROUP: usize = 128;

/// Every way in which the compiler is known to store a weight, with its size; the likeliest first.
pub(super) fn candidates(tensors: &[Tensor], weight: usize, deploy: &Deploy) -> Vec<(Fill, u64)> {
    let declared = &tensors[weight].declared;
    let half = if deploy.quantize.half() == Some(Quantize::F16) { DType::F16 } else { DType::Bf16 };
    let part = |encoding| EncodedWeight { weight, encoding };
    let elements = |dtype| Encoding::Elements { dtype, transposed: false };
    let dimensions =
        |part: &EncodedWeight| part.encoding.dimensions(&tensors[part.weight].declared);
    let dealt = |parts: Vec<EncodedWeight>, repeat| {
        let lanes = LANES.into_iter().filter({
            let [rows, ..] = dimensions(&parts[0]);
            move |lanes| rows.is_multiple_of(*lanes)
        });
        lanes.map(move |lanes| Fill::Dealt { parts: parts.clone(), repeat, lanes })
    };

    let mut fills = Vec::new();
    let (inputs, _) = declared.matrix();
    for (scheme, repeat) in schemes(deploy, inputs).into_iter().filter(|_| declared.is_linear()) {
        let scales = part(Encoding::Scales(scheme, half));
        fills.push(Fill::Plain(part(Encoding::Codes(scheme))));
        fills.extend(dealt(vec![scales], repeat));
        fills.extend(dealt(vec![part(Encoding::Zeros(scheme, DType::U8))], repeat));
        for dtype in [half, DType::U16] {
            fills.extend(dealt(vec![part(Encoding::Zeros(scheme, dtype)), scales], repeat));
        }
    }
    let dtypes =
        if declared.dtype == DType::F32 { vec![half, DType::F32] } else { vec![declared.dtype] };
    fills.extend(dtypes.iter().map(|&dtype| Fill::Plain(part(elements(dtype)))));
    if declared.is_linear() {
        fills.push(Fill::Plain(part(Encoding::Elements { dtype: half, transposed: true })));
    }
    // A list of places, which the module declares as floats.
    if declared.dtype == DType::F32 && !declared.is_probed() {
        fills.push(Fill::Plain(part(elements(DType::I32))));
    }
    // The scales and zeros of a checkpoint that is quantised already.
    if declared.is_group_parameter() {
        fills.extend(dealt(vec![part(elements(dtypes[0]))], 1));
        for (other, tensor) in tensors.iter().enumerate() {
            let zeros = &tensor.declared;
            if declared.dtype == DType::F32
                && zeros.dtype == DType::U8
                && zeros.shape == declared.shape
            {
                for dtype in [half, DType::U16] {
                    let zeros = EncodedWeight { weight: other, encoding: elements(dtype) };
                    fills.extend(dealt(vec![zeros, part(elements(half))], 1));
                }
            }
        }
    }

    let mut wholes = Vec::new();
    let mut shares = Vec::new();
    let cores = deploy.num_core as usize;
    for fill in fills {
        let [rows, columns, element] = dimensions(&fill.parts()[0]);
        let (copies, runs) = match &fill {
            Fill::Dealt { parts, repeat, lanes } => (parts.len() * repeat, *lanes),
            _ => (1, 1),
        };
        let size = rows * columns * element * copies;
        // A matrix may be divided between the cores by its outputs.
        if cores > 1 && size.is_multiple_of(runs * cores) {
            let share =
                |core| Fill::Share { whole: fill.clone().into(), run: size / runs, core, cores };
            shares.extend((0..cores).map(|core| (share(core), (size / cores) as u64)));
        }
        wholes.push((fill, size as u64));
    }
    [wholes, shares].concat()
}

/// The schemes for a matrix with so many `inputs`, each with how often a scale is repeated.
fn schemes(deploy: &Deploy, inputs: usize) -> Vec<(Scheme, usize)> {
    let Some(bits) = deploy.quantize.weight_bits() else { return Vec::new() };
    let spread = if deploy.q_symmetric { Spread::Symmetric } else { Spread::Asymmetric };
    let scheme = |group, spread| Scheme { bits, group, spread };
    let mut schemes = match usize::try_from(deploy.q_group_size) {
        Ok(0) => {
            let whole_row = if bits == 8 { Spread::Signed } else { Spread::Asymmetric };
            vec![
                (scheme(inputs, whole_row), inputs / FALLBACK_GROUP),
                (scheme(FALLBACK_GROUP, spread), 1),
            ]
        }
        Ok(group) => vec![(scheme(group, spread), 1)],
        Err(_) => vec![(scheme(inputs, spread), 1)],
    };
    schemes.retain(|(scheme, repeat)| {
        *repeat > 0 && scheme.group.is_multiple_of(2) && inputs.is_multiple_of(scheme.group)
    });
    schemes
}
