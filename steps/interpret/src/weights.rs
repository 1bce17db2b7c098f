//! Brings the weights of a step into the form in which it uses them.

use anyhow::{Context, Result, ensure};

use crate::matrix::{Codes, Matrix};
use crate::program::{MatrixWeights, Op, Step, WeightRef};

/// The values of one weight, as a checkpoint or a bmodel holds them.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The values.
    pub matrix: Matrix,
    /// Whether the matrix's rows are the columns that the module declares.
    pub transposed: bool,
}

impl Stored {
    /// The matrix whose rows are the declared columns if `transposed`, and else the declared rows.
    pub fn oriented(self, transposed: bool) -> Result<Matrix> {
        if self.transposed == transposed { Ok(self.matrix) } else { self.matrix.transposed() }
    }
}

/// Gives the values of a weight.
pub(crate) type Read<'a> = &'a mut dyn FnMut(&WeightRef) -> Result<Stored>;

/// The weights of one step.
#[derive(Clone, Debug, Default)]
pub(crate) struct StepWeights {
    /// The matrix of a linear, or a table.
    pub matrix: Option<Matrix>,
    /// A bias, a gain or an order. Empty if the step has none.
    pub vector: Vec<f32>,
}

impl StepWeights {
    /// Reads the weights of `step`, whose first operand is `inputs` wide.
    pub fn load(step: &Step, inputs: usize, read: Read) -> Result<Self> {
        let mut weights = Self::default();
        match &step.op {
            Op::Linear { matrix, bias } => {
                weights.matrix = Some(linear(matrix, [step.width, inputs], read)?);
                if let Some(bias) = bias {
                    weights.vector = declared(bias, read)?.to_floats();
                }
            }
            Op::Lookup { table } => weights.matrix = Some(declared(table, read)?),
            Op::RmsNorm { gain, .. } => weights.vector = declared(gain, read)?.to_floats(),
            Op::Permute { order } => {
                weights.vector = declared(order, read)?.to_floats();
                let fits = weights.vector.iter().all(|place| (0.0..inputs as f32).contains(place));
                ensure!(fits, "{} names an input that does not exist", order.name);
            }
            Op::Pick { places } => {
                weights.vector = places.iter().map(|&place| place as f32).collect()
            }
            Op::Activation(_) | Op::Add | Op::Mul | Op::Rope | Op::Attention { .. } => {}
        }
        Ok(weights)
    }
}

/// A weight with the rows that the module declares.
fn declared(weight: &WeightRef, read: Read) -> Result<Matrix> {
    oriented(weight, false, read)
}

/// A weight whose rows are, if `transposed`, the columns that the module declares.
fn oriented(weight: &WeightRef, transposed: bool, read: Read) -> Result<Matrix> {
    let unusable = || format!("cannot use the weight {}", weight.name);
    let matrix = read(weight)?.oriented(transposed).with_context(unusable)?;
    let [rows, columns] = weight.size;
    let expected = if transposed { [columns, rows] } else { [rows, columns] };
    ensure!(matrix.size() == expected, "{}: its size is {:?}", unusable(), matrix.size());
    Ok(matrix)
}

/// The matrix of a linear of this `size`, with a row for each output.
fn linear(weights: &MatrixWeights, size: [usize; 2], read: Read) -> Result<Matrix> {
    let (parts, bits, by_groups) = match weights {
        MatrixWeights::Floats { weight, row_per_output } => {
            return oriented(weight, !row_per_output, read);
        }
        MatrixWeights::Packed { parts, bits } => (parts, *bits, false),
        MatrixWeights::PackedByGroups { parts } => (parts, 4, true),
    };
    let [codes, scales, zeros] = parts;
    let scales = oriented(scales, by_groups, read)?.to_floats();
    let mut zeros = oriented(zeros, by_groups, read)?.to_floats();
    if zeros.len() * 2 == scales.len() {
        zeros = zeros.iter().flat_map(|pair| [pair % 16.0, (pair / 16.0).floor()]).collect();
    }
    let mut bytes = declared(codes, read)?.into_bytes()?;
    if by_groups {
        bytes = by_outputs(&bytes, size[0], codes.size[1]);
    }
    Matrix::quantized(size, Codes { bits, codes: bytes, scales, zeros })
        .with_context(|| format!("cannot use the weight {}", codes.name))
}

/// Each row of `row_size` bytes holds a run of every output. Joins the runs of each output.
fn by_outputs(bytes: &[u8], outputs: usize, row_size: usize) -> Vec<u8> {
    let run = row_size / outputs;
    let runs_of = |output| bytes.chunks(row_size).map(move |row| &row[output * run..][..run]);
    (0..outputs).flat_map(runs_of).collect::<Vec<_>>().concat()
}
