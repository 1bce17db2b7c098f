//! A program around generated C, and the files through which it is fed and read.
//!
//! The program reads the inputs' bytes from `inputs.bin`. It writes the run's status as 32 bits and
//! the outputs' bytes to `outputs.bin`. Given a number, it runs that many more times, and prints
//! the processor time of each in seconds.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use mlkiln_stablehlo::{Number, Tensor, Type};

use crate::emit::dialect::c_type;
use crate::{Interface, Profile};

pub const INPUTS: &str = "inputs.bin";
pub const OUTPUTS: &str = "outputs.bin";

impl Interface {
    /// The C of the program. For Coral it is freestanding, and makes Linux's calls for qemu.
    pub(crate) fn harness(&self) -> String {
        let (mut arrays, mut arguments, mut transfers) =
            (String::new(), String::new(), [String::new(), String::new()]);
        for (name, ty) in self.tensors() {
            let (element, count) = (c_type(self.profile.storage(ty.element)), ty.count().max(1));
            let _ = writeln!(arrays, "  {element} *{name} = allocate({count} * sizeof *{name});");
            let _ = write!(arguments, ", {name}");
            let _ = writeln!(
                transfers[usize::from(name.starts_with("out"))],
                "  transfer({name}, {});",
                self.bytes_of(ty)
            );
        }
        let template = match self.profile {
            Profile::Coral => include_str!("runtime/harness_coral.c.in"),
            _ => include_str!("runtime/harness.c.in"),
        };
        let parts = [
            ("$ARRAYS\n", &arrays),
            ("$ARGUMENTS", &arguments),
            ("$READ\n", &transfers[0]),
            ("$WRITE\n", &transfers[1]),
        ];
        let text =
            parts.iter().fold(template.to_owned(), |text, (from, to)| text.replace(from, to));
        text.replace("$SYMBOL", &self.symbol()).replace("$NAME", &self.name)
    }

    /// The content of `inputs.bin`. Each input has a name for messages.
    pub fn pack(&self, inputs: &[(String, Tensor)]) -> Result<Vec<u8>> {
        let types = || self.inputs.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        let (wanted, given) = (self.inputs.len(), inputs.len());
        ensure!(
            wanted == given,
            "the model takes {wanted} inputs ({}), but {given} are given",
            types()
        );
        let mut bytes = Vec::new();
        for (number, ((name, tensor), ty)) in inputs.iter().zip(&self.inputs).enumerate() {
            let mismatch = || format!("{name} holds {}, but input {number} is {ty}", tensor.ty());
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

/// Checks that `|got - expected| <= tolerance * (1 + |expected|)` for each element, and gives the
/// least tolerance that would pass. A NaN matches only a NaN, and an infinity only itself.
pub fn compare(got: &Tensor, expected: &Tensor, tolerance: f64) -> Result<f64> {
    let ty = got.ty();
    ensure!(ty.shape == expected.ty().shape, "it is {ty}, but {} is expected", expected.ty());
    let error = |index| match (got.get(index), expected.get(index)) {
        (Number::Integer(a), Number::Integer(b)) => (a - b).abs() as f64 / (1.0 + b.abs() as f64),
        (a, b) => match (a.to_f64(), b.to_f64()) {
            (a, b) if a == b || (a.is_nan() && b.is_nan()) => 0.0,
            (a, b) if a.is_finite() && b.is_finite() => (a - b).abs() / (1.0 + b.abs()),
            _ => f64::INFINITY,
        },
    };
    let (mut wrong, mut worst) = (0, (0, 0.0));
    for (index, error) in (0..ty.count()).map(|index| (index, error(index))) {
        wrong += usize::from(error > tolerance);
        if error > worst.1 {
            worst = (index, error);
        }
    }
    if wrong == 0 {
        return Ok(worst.1);
    }
    let (strides, index) = (mlkiln_stablehlo::strides(&ty.shape), worst.0);
    let place: Vec<_> =
        strides.iter().zip(&ty.shape).map(|(&stride, n)| index / stride as usize % n).collect();
    bail!(
        "{wrong} of {} values are outside the tolerance {tolerance:e}; the worst, at {place:?}, is {} where {} is expected",
        ty.count(),
        got.get(index),
        expected.get(index)
    )
}
