//! Finds out how the compiler laid out the probe weights, and proves that the packer does the same.
//!
//! Nothing here assumes a chip or a compiler version. Every encoding that the packer knows is tried
//! against every tensor that the bmodel lists, and the layout that results counts only if packing
//! it gives the compiler's section, bit for bit.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use mlkiln_bmodel::{PAGE, padding};
use mlkiln_cache::Store;

use super::candidates::candidates;
use super::is_probed;
use crate::deploy::Deploy;
use crate::pack::layout::{Encoding, Fill, Layout, Slot};
use crate::pack::{Packer, Steers};
use crate::tensor::Tensor;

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
                        !fill.parts().iter().any(|part| is_probed(&tensors[part.weight].declared));
                }
            }
        }
    }

    let known: Vec<_> = fills.iter().flatten().collect();
    let is_lost =
        |&weight: &usize| is_probed(&tensors[weight].declared) && !is_complete(weight, &known);
    if let Some(lost) = (0..tensors.len()).find(is_lost) {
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

/// Whether `fills` hold all of a weight. A place goes to the first weight that matches it, so this
/// also fails for the second of two weights that cannot be told apart.
fn is_complete(weight: usize, fills: &[&Fill]) -> bool {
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
