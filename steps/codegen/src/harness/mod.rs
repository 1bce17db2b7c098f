//! A program around generated C, and the files through which it is fed and read.
//!
//! The program reads the inputs' bytes from `inputs.bin`. It writes the run's status as 32 bits and
//! the outputs' bytes to `outputs.bin`. Given a number, it runs that many more times, and prints
//! the processor time of each in seconds.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Tensor, Type};

use crate::dialect::c_type;
use crate::interface::Interface;
use crate::options::Profile;

/// The file that the program reads.
pub const INPUTS: &str = "inputs.bin";
/// The file that the program writes.
pub const OUTPUTS: &str = "outputs.bin";

/// The system's headers that the program for `profile` includes, in its order.
pub fn system_headers(profile: Profile) -> &'static [&'static str] {
    match profile {
        Profile::Coral => &[],
        _ => &["stdint.h", "stdio.h", "stdlib.h", "string.h", "time.h"],
    }
}

impl Interface {
    /// The C of the program. From Coral's compiler it is freestanding, and makes Linux's calls for
    /// qemu.
    pub fn harness(&self) -> String {
        let mut arrays = String::new();
        let mut arguments = String::new();
        let mut transfers = [String::new(), String::new()];
        for (name, ty) in self.tensors() {
            let element = c_type(self.profile.storage(ty.element));
            let count = ty.count().max(1);
            let _ = writeln!(arrays, "  {element} *{name} = allocate({count} * sizeof *{name});");
            let _ = write!(arguments, ", {name}");
            let _ = writeln!(
                transfers[usize::from(name.starts_with("out"))],
                "  transfer({name}, {});",
                self.bytes_of(ty)
            );
        }
        let template = match self.profile {
            Profile::Coral => include_str!("coral.c.in"),
            _ => include_str!("hosted.c.in"),
        };
        let parts = [
            ("$ARRAYS\n", &arrays),
            ("$ARGUMENTS", &arguments),
            ("$READ\n", &transfers[0]),
            ("$WRITE\n", &transfers[1]),
        ];
        let text =
            parts.iter().fold(template.to_owned(), |text, (from, to)| text.replace(from, to));
        text.replace("$SYMBOL", &self.symbol).replace("$NAME", &self.name)
    }

    /// The content of `inputs.bin`. Each input has a name for messages.
    pub fn pack(&self, inputs: &[(String, Tensor)]) -> Result<Vec<u8>> {
        let types = || self.inputs.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        let wanted = self.inputs.len();
        let given = inputs.len();
        ensure!(
            wanted == given,
            "the model takes {wanted} inputs ({}), but {given} are given",
            types()
        );
        let mut bytes = Vec::new();
        for (number, ((name, tensor), ty)) in inputs.iter().zip(&self.inputs).enumerate() {
            let input = self.names.inputs.get(number);
            let input =
                input.map_or(number.to_string(), |name| format!("`{}`", name.escape_debug()));
            let mismatch = || format!("{name} holds {}, but input {input} is {ty}", tensor.ty());
            ensure!(tensor.ty().shape == ty.shape, mismatch());
            let held = tensor.convert(self.profile.held_as(ty.element));
            let kept = |index| held.get(index).to_f64() == tensor.get(index).to_f64();
            let exact =
                held.ty() == tensor.ty() || ty.element.is_float() || (0..ty.count()).all(kept);
            ensure!(exact, "{}, and its values do not fit that", mismatch());
            bytes.extend(held.bytes());
        }
        Ok(bytes)
    }

    /// The outputs in the content of `outputs.bin`, unless one of the module's checks failed.
    pub fn unpack(&self, bytes: &[u8]) -> Result<Vec<Tensor>> {
        let short = "the program wrote too little";
        let (status, mut rest) = bytes.split_first_chunk().context(short)?;
        if let Some(failed) = (u32::from_le_bytes(*status) as usize).checked_sub(1) {
            bail!(
                "{} failed",
                self.checks.get(failed).context("the program gave an unknown status")?
            );
        }
        let output = |ty: &Type| {
            let data = rest.split_off(..self.bytes_of(ty)).context(short)?;
            Tensor::new(Type::new(self.profile.held_as(ty.element), &*ty.shape), data.to_vec())
                .context(short)
        };
        self.outputs.iter().map(output).collect()
    }
}
