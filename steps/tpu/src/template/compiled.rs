//! The bmodel file that the compiler made of a shape, and the weights in it.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use mlkiln_bmodel::padding;

use crate::bmodel::{Bmodel, Span};
use crate::module::Module;
use crate::pack::layout::Fill;
use crate::section::Location;

/// The roles in which tests hold that a table can be left out.
const TABLE_ROLES: [&str; 4] =
    ["tpu.Gather.source", "tpu.MatMul.input", "tpu.MatMul.weight", "tpu.A16MatMul.weight"];

/// A table for which the compiler was given a stub.
pub(super) struct LeftOut {
    /// What belongs in its place.
    pub fill: Fill,
    /// The bytes that the compiler got.
    pub stub: Vec<u8>,
    /// By how many bytes the section is too short.
    pub missing: u64,
}

/// A bmodel file of the form that linking can fill in: one net with one section of weights.
pub(super) struct Compiled {
    file: fs_err::File,
    pub bmodel: Bmodel,
    /// The section of the weights.
    pub coefficients: Span,
    /// The length in bytes of that section, up to a stub.
    pub size: u64,
    /// The tensors in that section, but for a stub.
    pub locations: Vec<Location>,
    pub left_out: Option<LeftOut>,
}

impl Compiled {
    /// Opens the bmodel of `module`. Gives `None` if it has another form.
    pub fn open(path: &Path, module: &Module) -> Result<Option<Self>> {
        let bmodel = Bmodel::open(path)?;
        let [net] = bmodel.root().tables("net") else { return Ok(None) };
        let [stage] = net.tables("parameter") else { return Ok(None) };
        let [weights] = stage.tables("coeff_mem") else { return Ok(None) };
        let Some(&coefficients) = weights.binary("binary_coeff") else { return Ok(None) };
        if net.text("name") != module.name
            || !net.tables("cascade").is_empty()
            || weights.number("encrypt_mode") != 0
        {
            return Ok(None);
        }
        let locations = Location::all(weights);
        let file = fs_err::File::open(path)?;
        let size = coefficients.size;
        Ok(Some(Self { file, bmodel, coefficients, size, locations, left_out: None }))
    }

    /// Takes the stub of `table` off the end of the weights. Gives false unless it is there, unchanged.
    pub fn set_aside(&mut self, table: LeftOut) -> io::Result<bool> {
        let Some(Location { offset, role, .. }) = self.locations.pop() else { return Ok(false) };
        let padded = [&table.stub[..], padding(table.stub.len() as u64)].concat();
        let is_last = self.read_coefficients(offset, u64::MAX)? == padded;
        self.size = offset;
        self.left_out = Some(table);
        Ok(is_last && TABLE_ROLES.contains(&role.as_str()))
    }

    /// Up to `size` bytes of the weights, from `offset` on.
    pub fn read_coefficients(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        let size = size.min(self.coefficients.size.saturating_sub(offset));
        self.read(Span { start: self.coefficients.start + offset, size })
    }

    /// Whether a binary section besides the weights holds a name that differs between layers.
    /// Linking renames what is in the tables only.
    pub fn names_the_layer(&self, module: &Module) -> Result<bool> {
        let prefix = module.for_first_layer()?.1.map(|names| names.first);
        let net_name = Some(&module.name).filter(|name| name.ends_with('0'));
        let names: Vec<_> = prefix.iter().chain(net_name).map(String::as_bytes).collect();
        let mut found = false;
        self.bmodel.root().tables("net")[0].map(&mut |&span| {
            if span != self.coefficients {
                let bytes = self.read(span)?;
                found |= names.iter().any(|name| bytes.windows(name.len()).any(|at| at == *name));
            }
            Ok(())
        })?;
        Ok(found)
    }

    fn read(&self, span: Span) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; span.size as usize];
        self.file.file().read_exact_at(&mut bytes, self.bmodel.offset(span))?;
        Ok(bytes)
    }
}
