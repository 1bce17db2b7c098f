//! Finds out how the compiler laid out the probe weights, and proves that the packer does the same.
//!
//! Nothing here assumes a chip or a compiler version. Every encoding that the packer knows is tried
//! against every tensor that the bmodel lists, and the layout that results counts only if packing
//! it gives the compiler's section, bit for bit.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Result, bail};
use mlkiln_bmodel::{PAGE, padding};
use mlkiln_cache::Store;

use super::candidates::candidates;
use super::compiled::Compiled;
use crate::deploy::Deploy;
use crate::pack::layout::{Encoding, Fill, Layout, Slot};
use crate::pack::{NeedsCompiler, Packer};
use crate::section::Location;
use crate::tensor::Tensor;

/// The most bytes at the start of a tensor that are compared to recognise it.
const RECOGNITION_SIZE: usize = 1 << 20;

/// Why a compile gives no template.
#[derive(Debug)]
pub(super) struct Unproven(pub String);

impl Unproven {
    pub fn new(reason: &str) -> Self {
        Self(reason.to_owned())
    }

    /// The probe of the weight with this `name` is not in the compiler's output, or not all of it.
    pub fn unknown_form(name: &str) -> Self {
        Self(format!("the compiler stores {name} in a form that the packer does not know"))
    }
}

impl fmt::Display for Unproven {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unproven {}

/// A layout that has been found, and not yet proven.
pub(super) struct FoundLayout {
    pub layout: Layout,
    pub constants: Vec<u8>,
    /// Whether the section has tensors that match no weight. They are taken for constants, which
    /// only a compile with other probes can confirm.
    pub has_unmatched_tensors: bool,
}

/// Finds out how the weights of `compiled` were made from `tensors`, or fails with [`Unproven`].
pub(super) fn discover(
    store: &Store,
    tensors: &[Tensor],
    deploy: &Deploy,
    compiled: &Compiled,
) -> Result<FoundLayout> {
    let mut packer = Packer::new(store, tensors, false);
    let mut fills: Vec<Option<Fill>> = vec![None; compiled.locations.len()];
    let mut is_constant = vec![false; compiled.locations.len()];
    let (probes, others): (Vec<_>, Vec<_>) =
        (0..tensors.len()).partition(|&i| tensors[i].declared.is_probed());
    for weight in probes.into_iter().chain(others) {
        for (fill, size) in candidates(tensors, weight, deploy) {
            let free = |&place: &usize| {
                fills[place].is_none()
                    && compiled.locations[place].size == size.next_multiple_of(PAGE)
            };
            let free: Vec<_> = (0..fills.len()).filter(free).collect();
            if free.is_empty() {
                continue;
            }
            let Some(start) = first_chunk(&mut packer, &fill)? else { continue };
            for place in free {
                let offset = compiled.locations[place].offset;
                // Symmetric zeros are all alike, so only their end tells whose they are.
                let padding = padding(size);
                if compiled.read_coefficients(offset, start.len() as u64)? == start
                    && compiled.read_coefficients(offset + size, padding.len() as u64)? == padding
                {
                    fills[place] = Some(fill.clone());
                    is_constant[place] =
                        !fill.parts().iter().any(|part| tensors[part.weight].declared.is_probed());
                }
            }
        }
    }

    let left_out = compiled.placed().into_iter().flat_map(|placed| &placed.tensors);
    let left_out = left_out.filter_map(|(_, fill)| fill.as_ref());
    let known: Vec<_> = fills.iter().flatten().chain(left_out).collect();
    let is_lost =
        |&weight: &usize| tensors[weight].declared.is_probed() && !is_complete(weight, &known);
    if let Some(lost) = (0..tensors.len()).find(is_lost) {
        bail!(Unproven::unknown_form(&tensors[lost].declared.name));
    }

    let has_unmatched_tensors = fills.iter().any(Option::is_none);
    let mut slots = Vec::new();
    let mut constants = Vec::new();
    for ((fill, is_constant), &Location { offset, size, .. }) in
        fills.into_iter().zip(is_constant).zip(&compiled.locations)
    {
        let fill = match fill {
            Some(fill) if !is_constant => fill,
            _ => {
                let start = constants.len();
                constants.extend(compiled.read_coefficients(offset, size)?);
                Fill::Constant(start..constants.len())
            }
        };
        slots.push(Slot { offset, fill });
    }
    slots.sort_by_key(|slot| slot.offset);
    Ok(FoundLayout {
        layout: Layout { size: compiled.size, slots },
        constants,
        has_unmatched_tensors,
    })
}

/// Whether packing `tensors` gives exactly the weights of `compiled`.
pub(super) fn reproduces(
    store: &Store,
    tensors: &[Tensor],
    found: &FoundLayout,
    compiled: &Compiled,
) -> Result<bool> {
    let mut comparison = Comparison { compiled, offset: 0, equal: true };
    match Packer::new(store, tensors, false).write(&found.layout, &found.constants, &mut comparison)
    {
        Err(error) if error.is::<NeedsCompiler>() => Ok(false),
        other => other.map(|()| comparison.equal && comparison.offset == compiled.size),
    }
}

/// Compares what is written to it with the compiler's weights.
struct Comparison<'a> {
    compiled: &'a Compiled,
    offset: u64,
    equal: bool,
}

impl Write for Comparison<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.equal = self.equal
            && self.compiled.read_coefficients(self.offset, bytes.len() as u64)? == bytes;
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
        start = Some(bytes[..bytes.len().min(RECOGNITION_SIZE)].to_vec());
        Ok(false)
    });
    match filled {
        Err(error) if !error.is::<NeedsCompiler>() => Err(error),
        _ => Ok(start),
    }
}

/// Whether `fills` hold all of a weight. A place goes to the first weight that matches it, so this
/// also fails for the second of two weights that cannot be told apart.
pub(super) fn is_complete(weight: usize, fills: &[&Fill]) -> bool {
    let has_all_shares = |fill: &&&Fill| match fill {
        Fill::Share { whole, run, cores, .. } => (0..*cores).all(|core| {
            fills.contains(&&Fill::Share { whole: whole.clone(), run: *run, core, cores: *cores })
        }),
        _ => true,
    };
    let parts = fills.iter().filter(has_all_shares).flat_map(|fill| fill.parts());
    let held: Vec<_> =
        parts.filter(|part| part.weight == weight).map(|part| part.encoding).collect();
    held.iter().any(|encoding| match *encoding {
        Encoding::Elements { .. } => true,
        Encoding::Codes(scheme) => {
            let scales =
                held.iter().any(|other| matches!(other, Encoding::Scales(of, _) if *of == scheme));
            let zeros =
                held.iter().any(|other| matches!(other, Encoding::Zeros(of, _) if *of == scheme));
            scales && (zeros || scheme.fixed_zero().is_some())
        }
        Encoding::Scales(..) | Encoding::Zeros(..) => false,
    })
}
