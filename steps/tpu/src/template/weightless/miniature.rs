//! A piece whose large matrices are cut to a few rows, and what the compiler lowers them to.
//!
//! Only the weights' types are cut. The activations keep their shapes, so the lowered module is the
//! real one but for the weights. A linear's rows are its inputs, which lowering does not compare with
//! anything; it does check the outputs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use mlkiln_cache::Store;

use super::reshape::reshape;
use crate::deploy::Deploy;
use crate::dtype::DType;
use crate::module::{DeclaredWeight, Module};
use crate::npz::Array;
use crate::pack::Packer;
use crate::pack::layout::Fill;
use crate::piece::LoadedPiece;
use crate::template::candidates::candidates;
use crate::template::probe::Probe;
use crate::tensor::Tensor;

/// A cut matrix keeps at least so many rows, which has room for all awkward values of a probe.
const FEWEST_ROWS: usize = 128;
/// A tower has hundreds of matrices, none of them quantised. Each keeps the fewest rows with which even
/// a table's probe has its awkward ones.
const FEWEST_ROWS_IN_A_TOWER: usize = 32;
/// A smaller matrix is not worth cutting.
const FEWEST_ELEMENTS: usize = 1 << 17;

/// For each weight that is cut, by its index, the rows that it keeps.
pub(super) type Cuts = BTreeMap<usize, usize>;

/// What a lowered array of the miniature stands for in the real piece.
pub(super) struct RealArray {
    pub fill: Fill,
    pub shape: [usize; 2],
    /// The length in bytes.
    pub size: u64,
}

/// Chooses the matrices to cut.
///
/// Each keeps at least two groups, and the same remainder after whole groups. Matrices with other
/// numbers of rows keep other numbers, so that even their constant zeros can be told apart.
pub(super) fn choose_cuts(weights: &[DeclaredWeight], deploy: &Deploy, is_tower: bool) -> Cuts {
    let step = match usize::try_from(deploy.q_group_size) {
        _ if is_tower => FEWEST_ROWS_IN_A_TOWER,
        Ok(group @ 1..) => FEWEST_ROWS.next_multiple_of(2 * group),
        _ if deploy.quantize.has_groups() => 2 * FEWEST_ROWS,
        _ => FEWEST_ROWS,
    };
    let rows = |weight: &DeclaredWeight| weight.matrix().0;
    let cuttable = || weights.iter().enumerate().filter(|(_, weight)| can_be_cut(weight));
    let mut taken: Vec<_> = weights.iter().filter(|weight| weight.is_linear()).map(rows).collect();
    let mut cuts = Cuts::new();
    // The shortest matrices have the fewest choices, so they choose first.
    for height in cuttable().map(|(_, weight)| rows(weight)).collect::<BTreeSet<_>>() {
        let mut choices = (step + height % step..=height / 2).step_by(step);
        if let Some(kept) = choices.find(|kept| !taken.contains(kept)) {
            taken.push(kept);
            let alike = cuttable().filter(|(_, weight)| rows(weight) == height);
            cuts.extend(alike.map(|(index, _)| (index, kept)));
        }
    }
    cuts
}

fn can_be_cut(weight: &DeclaredWeight) -> bool {
    let is_matrix_or_table = |(operation, position): &(String, usize)| {
        matches!(
            (operation.as_str(), position),
            ("top.MatMul", 0..=1) | ("top.Mlp", 1..=3) | ("top.Gather", 0)
        )
    };
    weight.is_probed()
        && weight.dtype == DType::F32
        && weight.shape.len() == 2
        && weight.count() >= FEWEST_ELEMENTS
        && weight.uses.iter().all(is_matrix_or_table)
}

/// `piece` with these `cuts`, and with new probes for the weights that are cut.
pub(super) fn miniature(piece: &LoadedPiece, cuts: &Cuts) -> Result<LoadedPiece> {
    let weights = &piece.module.weights;
    let shape = |(&index, &rows): (&usize, _)| {
        (weights[index].name.as_str(), [rows, weights[index].matrix().1])
    };
    let text = reshape(&piece.module.text, &cuts.iter().map(shape).collect())?;
    let mut small = LoadedPiece { module: Module::parse(text.as_bytes())?, ..piece.clone() };
    for &index in cuts.keys() {
        let declared = small.module.weights[index].clone();
        small.tensors[index] = Tensor { weight: Probe::weight(&declared, index as u32), declared };
    }
    Ok(small)
}

/// For each of the `arrays` that `small` was lowered to, what it stands for in `real`. That is
/// `None` unless the packer makes exactly its bytes of a weight that was cut.
pub(super) fn identify(
    store: &Store,
    [small, real]: [&LoadedPiece; 2],
    cuts: &Cuts,
    arrays: &[Array],
) -> Result<Vec<Option<RealArray>>> {
    let mut packer = Packer::new(store, &small.tensors, false);
    let mut found: Vec<_> = arrays.iter().map(|_| None).collect();
    for &weight in cuts.keys() {
        // Both lists have the same forms in the same order, as both weights have the same columns.
        for (form, real_form) in lowered_forms(small, weight).zip(lowered_forms(real, weight)) {
            let fits =
                |array: &Array| array.shape == form.shape && array.bytes.len() as u64 == form.size;
            if !arrays.iter().any(fits) {
                continue;
            }
            let mut bytes = Vec::new();
            packer.fill(&form.fill, &[], &mut |chunk| {
                bytes.extend_from_slice(chunk);
                Ok(true)
            })?;
            // Symmetric zeros are all alike, and each array of them goes to one weight.
            let mut unclaimed = arrays.iter().zip(&mut found).filter(|(_, real)| real.is_none());
            if let Some((_, real)) =
                unclaimed.find(|(array, _)| fits(array) && array.bytes == bytes)
            {
                *real = Some(real_form);
            }
        }
    }
    Ok(found)
}

/// The forms that a weight may have after lowering: in plain order, and in one piece.
pub(super) fn lowered_forms(piece: &LoadedPiece, weight: usize) -> impl Iterator<Item = RealArray> {
    let declared = &piece.tensors[weight].declared;
    candidates(&piece.tensors, weight, &piece.deploy).into_iter().filter_map(|(fill, size)| {
        let (part, repeat) = match &fill {
            Fill::Plain(part) => (part, 1),
            Fill::Dealt { parts, repeat, lanes: 1 } if parts.len() == 1 => (&parts[0], *repeat),
            _ => return None,
        };
        let [rows, columns, _] = part.encoding.dimensions(declared);
        Some(RealArray { fill, shape: [rows, columns * repeat], size })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chip::{Chip, Quantize};

    #[test]
    fn a_cut_keeps_the_remainder_and_tells_other_heights_apart() {
        let linear = |rows| DeclaredWeight {
            name: String::new(),
            shape: vec![rows, 1024],
            dtype: DType::F32,
            uses: vec![("top.MatMul".into(), 1)],
        };
        let weights = [6144, 2048, 6144, 128, 151_665].map(linear);
        let cuts = choose_cuts(&weights, &Deploy::new(Chip::Bm1684x, Quantize::W4Bf16), false);
        assert_eq!(cuts, [(0, 384), (1, 256), (2, 384), (4, 128 + 113)].into());
    }
}
