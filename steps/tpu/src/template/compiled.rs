//! The bmodel file that the compiler made of a shape, and the weights in it.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;

use crate::bmodel::{Bmodel, Span};
use crate::module::Module;

/// A bmodel file of the form that linking can fill in: one net with one section of weights.
pub(super) struct Compiled {
    file: fs_err::File,
    pub bmodel: Bmodel,
    /// The section of the weights.
    pub coefficients: Span,
    /// The offset and the padded size of each tensor in that section, in ascending order.
    pub places: Vec<(u64, u64)>,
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
        let locations = weights.tables("location").iter();
        let mut places: Vec<_> =
            locations.map(|at| (at.number("offset"), at.number("size"))).collect();
        places.sort_unstable();
        places.dedup();
        Ok(Some(Self { file: fs_err::File::open(path)?, bmodel, coefficients, places }))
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
