//! Chooses the codes, scales and zeros of a quantised matrix from the inputs that it sees.
//!
//! Sum the inputs into [`Moments`], and a [`Calibrator`] quantises each matrix that takes them. It
//! first refits the matrix by least squares, so that it makes up for the errors of the layers before it,
//! and then rounds it so that the errors of its weights cancel on such inputs. [`StandIns`] turns the
//! result into floats from which the compiler and the packer get the same codes.
//!
//! No row ends further from its goal on the calibration tokens than plain rounding would leave it,
//! whatever the inputs are. The bytes do not depend on the number of threads, but another processor
//! may round sums differently and so choose other codes, which are as good.
//!
//! Each line of modules uses only lines below it:
//!
//! ```text
//! calibrator                 refits, rounds, and holds the result against plain rounding
//! rounding, moments, stored  error feedback; sums over tokens; the kept bytes
//! trial, cholesky            one group on many grids; factors and linear systems
//! grid, matrix, states       formats and grids; products; hidden states as they are kept
//! ```

mod calibrator;
mod cholesky;
mod grid;
mod matrix;
mod moments;
mod rounding;
pub mod states;
mod stored;
#[cfg(test)]
mod tests;
mod trial;

mlkiln_logic::include_digests!();

pub use calibrator::Calibrator;
pub use grid::Format;
pub use moments::{Moments, Residual};
pub use stored::StandIns;
