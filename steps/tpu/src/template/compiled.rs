//! The bmodel file that the compiler made of a shape, and the weights in it.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;

use super::placed::Placed;
use crate::bmodel::{Bmodel, Span};
use crate::module::Module;
use crate::section::Location;

/// A bmodel file of the form that linking can fill in: one net with one section of weights.
pub(super) struct Compiled {
    file: fs_err::File,
    pub bmodel: Bmodel,
    weights: Weights,
    /// The length in bytes of the weights that the compiler was given whole.
    pub size: u64,
    /// The tensors among those.
    pub locations: Vec<Location>,
}

/// Where the weights of a [`Compiled`] are.
enum Weights {
    /// In this section of the file.
    Section(Span),
    /// Not in the file, as the compiler had only stubs of some.
    Placed(Placed),
}

impl Compiled {
    /// Opens the bmodel of `module`, which has no weights if they are `placed`. Gives `None` if it has
    /// another form.
    pub fn open(path: &Path, module: &Module, placed: Option<Placed>) -> Result<Option<Self>> {
        let bmodel = Bmodel::open(path)?;
        let [net] = bmodel.root().tables("net") else { return Ok(None) };
        let [stage] = net.tables("parameter") else { return Ok(None) };
        if net.text("name") != module.name || !net.tables("cascade").is_empty() {
            return Ok(None);
        }
        let (size, locations, weights) = match (stage.tables("coeff_mem"), placed) {
            ([], Some(placed)) => {
                (placed.given.len() as u64, placed.given_locations(), Weights::Placed(placed))
            }
            ([table], None) if table.number("encrypt_mode") == 0 => {
                let Some(&section) = table.binary("binary_coeff") else { return Ok(None) };
                (section.size, Location::all(table), Weights::Section(section))
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { file: fs_err::File::open(path)?, bmodel, weights, size, locations }))
    }

    /// The section of the weights, if the file has one.
    pub fn section(&self) -> Option<Span> {
        if let Weights::Section(section) = self.weights { Some(section) } else { None }
    }

    /// The places of the weights, if the file has none.
    pub fn placed(&self) -> Option<&Placed> {
        if let Weights::Placed(placed) = &self.weights { Some(placed) } else { None }
    }

    /// Up to `size` bytes of the weights, from `offset` on.
    pub fn read_coefficients(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        let offset = offset.min(self.size);
        let size = size.min(self.size - offset);
        match &self.weights {
            Weights::Section(section) => self.read(Span { start: section.start + offset, size }),
            Weights::Placed(placed) => {
                Ok(placed.given[offset as usize..][..size as usize].to_vec())
            }
        }
    }

    /// Whether a binary section besides the weights holds a name that differs between layers.
    /// Linking renames what is in the tables only.
    pub fn names_the_layer(&self, module: &Module) -> Result<bool> {
        let prefix = module.for_first_layer()?.1.map(|names| names.first);
        let net_name = Some(&module.name).filter(|name| name.ends_with('0'));
        let names: Vec<_> = prefix.iter().chain(net_name).map(String::as_bytes).collect();
        let mut found = false;
        self.bmodel.root().tables("net")[0].map(&mut |&span| {
            if Some(span) != self.section() {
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
