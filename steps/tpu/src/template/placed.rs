//! The weights of a bmodel that was generated without them, as the compiler had placed them.
//!
//! Code generation only copies each weight to its address. So the module with its addresses, and the
//! weights' file that goes with it, say all that the section would have held.

use anyhow::{Context, Result, ensure};
use mlkiln_bmodel::{PAGE, padding};
use mlkiln_exec::Workspace;

use crate::module::{DeclaredWeight, declaration, location_aliases};
use crate::npz::read_arrays;
use crate::pack::layout::{Fill, Layout, Slot};
use crate::paths::file;
use crate::section::Location;

/// The roles in which tests hold that a table can be left out.
const TABLE_ROLES: [&str; 4] =
    ["tpu.Gather.source", "tpu.MatMul.input", "tpu.MatMul.weight", "tpu.A16MatMul.weight"];

/// A table for which the compiler was given a stub.
pub(super) struct LeftOut {
    /// What belongs in its place.
    pub fill: Fill,
    /// The length of the table in bytes.
    pub size: u64,
    /// The bytes that the compiler got.
    pub stub: Vec<u8>,
}

/// A section of weights that was never written.
pub(super) struct Placed {
    /// The address of its first byte.
    pub address: u64,
    /// Each tensor in order, and what belongs in its place if it was left out.
    pub tensors: Vec<(Location, Option<Fill>)>,
    /// The other tensors, one after another and each padded to a page.
    pub given: Vec<u8>,
}

impl Placed {
    /// Reads what a compile left in `workspace`. Fails unless the weights follow each other without a
    /// gap, and the stub of each of the `tables` is among them, unchanged.
    pub fn read(workspace: &Workspace, mut tables: Vec<LeftOut>) -> Result<Self> {
        let text = fs_err::read_to_string(workspace.path(file::PLACED))?;
        let address = number_after(&text, "module.coeff_addr = ")?;
        let declared = placed_weights(&text)?;
        let weights: Vec<_> = declared.iter().map(|(weight, _)| weight.clone()).collect();
        let arrays = read_arrays(&workspace.path(file::PLACED_WEIGHTS), &weights)?;
        let mut placed = Self { address, tensors: Vec::new(), given: Vec::new() };
        let mut end = 0;
        for (weight, Location { offset, size, role }) in declared {
            let name = &weight.name;
            ensure!(offset == address + end, "{name} does not follow the weight before it");
            let array = arrays.iter().find(|array| array.name == *name);
            let bytes = &array.with_context(|| format!("{name} has no values"))?.bytes;
            let table = tables.iter().position(|table| table.size == size && table.stub == *bytes);
            let fill = table.map(|index| tables.remove(index).fill);
            if fill.is_some() {
                ensure!(TABLE_ROLES.contains(&role.as_str()), "{name} is a {role}");
            } else {
                ensure!(bytes.len() as u64 == size, "{name} has another size than its type");
                placed.given.extend([bytes, padding(size)].concat());
            }
            let size = size.next_multiple_of(PAGE);
            placed.tensors.push((Location { offset: end, size, role }, fill));
            end += size;
        }
        ensure!(tables.is_empty(), "a stub is not among the weights");
        ensure!(
            end == number_after(&text, "module.coeff_size = ")?,
            "they do not fill their section"
        );
        Ok(placed)
    }

    /// Where the tensors lie in [`given`](Self::given).
    pub fn given_locations(&self) -> Vec<Location> {
        let given = self.tensors.iter().filter(|(_, fill)| fill.is_none());
        let moved = given.scan(0, |end, (location, _)| {
            *end += location.size;
            Some(Location { offset: *end - location.size, ..location.clone() })
        });
        moved.collect()
    }

    /// The layout of the whole section, from that of [`given`](Self::given).
    pub fn layout(&self, given: Layout) -> Layout {
        let mut given = given.slots.into_iter().map(|slot| slot.fill);
        let slots = self.tensors.iter().filter_map(|(Location { offset, .. }, left_out)| {
            Some(Slot { offset: *offset, fill: left_out.clone().or_else(|| given.next())? })
        });
        let size = self.tensors.iter().map(|(location, _)| location.size).sum();
        Layout { size, slots: slots.collect() }
    }
}

/// The weights in the module's order, each with its address, its length without padding, and its role.
fn placed_weights(text: &str) -> Result<Vec<(DeclaredWeight, Location)>> {
    let aliases = location_aliases(text);
    // `%1 = "top.Weight"() {path = "ROLE"} : () -> tensor<2x3xbf16, ADDRESS : i64> loc(#loc4)`
    let read = |line: &str| {
        let (start, end) = line.split_once(" : i64> loc(")?;
        let (start, address) = start.rsplit_once(", ")?;
        let role = line.split_once("path = \"")?.1.split('"').next()?.to_owned();
        let weight = declaration(&format!("{start}> loc({end}"), &aliases).ok()?;
        let size = (weight.count() * weight.dtype.size()) as u64;
        Some((weight, Location { offset: address.parse().ok()?, size, role }))
    };
    let lines = text.lines().map(str::trim).filter(|line| line.contains(" = \"top.Weight\"("));
    lines.map(|line| read(line).with_context(|| format!("cannot read `{line}`"))).collect()
}

fn number_after(text: &str, marker: &str) -> Result<u64> {
    let number = text.split_once(marker).and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    number.with_context(|| format!("the module has no `{marker}`"))
}
