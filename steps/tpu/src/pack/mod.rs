//! The packer: from a checkpoint's bytes to the coefficient section that the compiler would write.

mod check_code;
pub(crate) mod division;
pub(crate) mod layout;
pub(crate) mod node;
mod packer;
mod quantize;

pub(crate) use self::packer::{LARGEST_PROVEN, NeedsCompiler, Packer};
pub use self::quantize::{Quantized, Scheme, Spread};
use crate::dtype::DType;
use crate::float::widen;

/// Quantises the rows of a matrix that is in memory, as linking does. For measuring the packer.
pub fn quantize(dtype: DType, bytes: &[u8], scheme: Scheme) -> Quantized {
    let mut matrix = Quantized::new(scheme, bytes.len() / dtype.size());
    let mut values = Vec::new();
    for chunk in bytes.chunks(crate::tensor::CHUNK.next_multiple_of(scheme.group) * dtype.size()) {
        widen(dtype, chunk, &mut values);
        matrix.extend(&values);
    }
    matrix
}
