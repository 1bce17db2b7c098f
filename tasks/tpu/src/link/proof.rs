//! Finds out how the compiler laid out the probe weights, and proves that the packer does the same.
//!
//! Nothing here assumes a chip or a compiler version. Every encoding that the packer knows is tried
//! against every tensor that the bmodel lists, and the layout that results counts only if packing
//! it gives the compiler's section, bit for bit.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use mlkiln_cache::Store;

use super::is_probed;
use crate::bmodel::{PAGE, padding};
use crate::chip::Quantize;
use crate::deploy::Deploy;
use crate::pack::layout::{Encoding, Fill, Layout, Part, Slot};
use crate::pack::{Packer, Scheme, Spread, Steers};
use crate::tensor::Tensor;
use crate::weight::DType;

/// The lane counts of the chips, and some to spare.
const LANES: [usize; 6] = [64, 32, 16, 8, 4, 1];
/// With a scale for a whole row, the compiler repeats it for groups of this size.
const FALLBACK_GROUP: usize = 128;

/// The coefficient section of a bmodel file.
pub(crate) struct Coefficients {
    pub file: fs_err::File,
    pub start: u64,
    pub size: u64,
    /// The offset and padded size of each tensor in it.
    pub places: Vec<(u64, u64)>,
}

impl Coefficients {
    fn read(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; size.min(self.size.saturating_sub(offset)) as usize];
        self.file.file().read_exact_at(&mut bytes, self.start + offset)?;
        Ok(bytes)
    }
}

/// A layout that has been found, and not yet proven.
pub(crate) struct Found {
    pub layout: Layout,
    pub constants: Vec<u8>,
    /// Whether some constants are no weight's. Only other probes can show that they are constant.
    pub has_strangers: bool,
}

/// The layout of `section`, or why there is none.
pub(crate) fn discover(
    store: &Store,
    tensors: &[Tensor],
    deploy: &Deploy,
    section: &Coefficients,
) -> Result<Result<Found, String>> {
    let mut packer = Packer::new(store, tensors, false);
    let mut fills: Vec<Option<Fill>> = vec![None; section.places.len()];
    let mut pinned = vec![false; section.places.len()];
    let (probes, others): (Vec<_>, Vec<_>) =
        (0..tensors.len()).partition(|&i| is_probed(&tensors[i].declared));
    for weight in probes.into_iter().chain(others) {
        for (fill, size) in candidates(tensors, weight, deploy) {
            let free = |&place: &usize| {
                fills[place].is_none() && section.places[place].1 == size.next_multiple_of(PAGE)
            };
            let free: Vec<_> = (0..fills.len()).filter(free).collect();
            if free.is_empty() {
                continue;
            }
            let Some(start) = first_chunk(&mut packer, &fill)? else { continue };
            for place in free {
                let offset = section.places[place].0;
                // Symmetric zeros are all alike, so only their end tells whose they are.
                let padding = padding(size);
                if section.read(offset, start.len() as u64)? == start
                    && section.read(offset + size, padding.len() as u64)? == padding
                {
                    fills[place] = Some(fill.clone());
                    pinned[place] =
                        !parts(&fill).iter().any(|part| is_probed(&tensors[part.weight].declared));
                }
            }
        }
    }

    let found = |weight| {
        fills
            .iter()
            .flatten()
            .flat_map(parts)
            .any(|part| part.weight == weight && holds_values(part))
    };
    let needed = |tensor: &Tensor| is_probed(&tensor.declared) && !tensor.declared.uses.is_empty();
    if let Some(lost) =
        (0..tensors.len()).find(|&weight| needed(&tensors[weight]) && !found(weight))
    {
        let name = &tensors[lost].declared.name;
        return Ok(Err(format!(
            "the compiler stores {name} in a form that the packer does not know"
        )));
    }

    let has_strangers = fills.iter().any(Option::is_none);
    let (mut slots, mut constants) = (Vec::new(), Vec::new());
    for ((fill, pinned), &(offset, size)) in fills.into_iter().zip(pinned).zip(&section.places) {
        let fill = match fill {
            Some(fill) if !pinned => fill,
            _ => {
                let start = constants.len();
                constants.extend(section.read(offset, size)?);
                Fill::Constant(start..constants.len())
            }
        };
        slots.push(Slot { offset, fill });
    }
    slots.sort_by_key(|slot| slot.offset);
    Ok(Ok(Found { layout: Layout { size: section.size, slots }, constants, has_strangers }))
}

/// Whether packing `tensors` gives exactly `section`.
pub(crate) fn reproduces(
    store: &Store,
    tensors: &[Tensor],
    found: &Found,
    section: &Coefficients,
) -> Result<bool> {
    let mut comparison = Comparison { section, offset: 0, equal: true };
    match Packer::new(store, tensors, false).write(&found.layout, &found.constants, &mut comparison)
    {
        Err(error) if error.is::<Steers>() => Ok(false),
        other => other.map(|()| comparison.equal && comparison.offset == section.size),
    }
}

struct Comparison<'a> {
    section: &'a Coefficients,
    offset: u64,
    equal: bool,
}

impl Write for Comparison<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.equal = self.equal && self.section.read(self.offset, bytes.len() as u64)? == bytes;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Enough of a slot to recognise it by.
fn first_chunk(packer: &mut Packer, fill: &Fill) -> Result<Option<Vec<u8>>> {
    let mut start = None;
    let filled = packer.fill(fill, &[], &mut |bytes| {
        start = Some(bytes[..bytes.len().min(1 << 20)].to_vec());
        Ok(false)
    });
    match filled {
        Err(error) if !error.is::<Steers>() => Err(error),
        _ => Ok(start),
    }
}

fn parts(fill: &Fill) -> &[Part] {
    match fill {
        Fill::Plain(part) => std::slice::from_ref(part),
        Fill::Dealt { parts, .. } => parts,
        Fill::Constant(_) => &[],
    }
}

fn holds_values(part: &Part) -> bool {
    matches!(part.encoding, Encoding::Elements { .. } | Encoding::Codes(_))
}

/// Every way in which the compiler is known to store a weight, with its size; the likeliest first.
fn candidates(tensors: &[Tensor], weight: usize, deploy: &Deploy) -> Vec<(Fill, u64)> {
    let declared = &tensors[weight].declared;
    let half = if deploy.quantize.half() == Some(Quantize::F16) { DType::F16 } else { DType::Bf16 };
    let part = |encoding| Part { weight, encoding };
    let elements = |dtype| Encoding::Elements { dtype, transposed: false };
    let dimensions = |part: &Part| part.encoding.dimensions(&tensors[part.weight].declared);
    let dealt = |parts: Vec<Part>, repeat| {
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
                    let zeros = Part { weight: other, encoding: elements(dtype) };
                    fills.extend(dealt(vec![zeros, part(elements(half))], 1));
                }
            }
        }
    }

    let sized = |fill: Fill| {
        let repeat = if let Fill::Dealt { repeat, .. } = fill { repeat } else { 1 };
        let size: usize =
            parts(&fill).iter().map(|part| dimensions(part).iter().product::<usize>()).sum();
        (fill, (size * repeat) as u64)
    };
    fills.into_iter().map(sized).collect()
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
