//! Runs one piece in the float model and in the quantised one side by side, and stops before each
//! matrix to choose its codes. So each is calibrated on what the matrices before it really give.

use anyhow::{Context, Result};
use mlkiln_calibrate::{Calibrator, Moments, Residual};
use mlkiln_exec::check_interrupt;
use mlkiln_interpret::{Frame, Matrix, MatrixWeights, Net, Op, Program, Rows, ValueId};

use super::matrices::QuantizedMatrix;
use super::states::Pair;

/// A piece in both models, and how far each batch of windows has got through it.
pub struct Progress {
    nets: Pair<Net>,
    frames: Vec<Pair<Frame>>,
}

/// The matrices that take one value: query, key and value; or gate and up; or one alone.
struct Stage<'a> {
    input: ValueId,
    /// Each matrix with the index of its step, in the order of the steps.
    matrices: Vec<(usize, &'a QuantizedMatrix)>,
}

impl Progress {
    /// The start of the float piece `net`, on these `batches` of windows.
    pub fn new(net: Net, batches: Vec<Pair<Rows>>, window: usize) -> Self {
        let start = |Pair { float, quantized }| Pair {
            float: Frame::new(float, window),
            quantized: Frame::new(quantized, window),
        };
        let nets = Pair { quantized: net.clone(), float: net };
        Self { nets, frames: batches.into_iter().map(start).collect() }
    }

    /// Chooses the codes of `matrices` on so many different `tokens`, and passes each one's to `keep`.
    /// Unless the piece `goes_on` after them, the quantised net is not given them.
    pub fn quantize(
        &mut self,
        matrices: &[QuantizedMatrix],
        tokens: usize,
        goes_on: bool,
        mut keep: impl FnMut(&QuantizedMatrix, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        for stage in stages(self.nets.float.program(), matrices)? {
            let mut moments = self.moments(&stage)?;
            let calibrator = Calibrator::new(&mut moments, tokens, stage.matrices[0].1.format);
            for (step, matrix) in stage.matrices {
                check_interrupt()?;
                let stored = self.nets.float.matrix(step).context("a linear has no matrix")?;
                let mut values = stored.to_floats();
                keep(matrix, calibrator.quantize(&mut values, matrix.quantized))?;
                if goes_on {
                    let quantized = Matrix::of_floats(stored.size(), &values)?;
                    self.nets.quantized.replace_matrix(step, quantized)?;
                }
            }
        }
        Ok(())
    }

    /// The piece's results, batch by batch.
    pub fn finish(self) -> impl Iterator<Item = Result<Pair<Rows>>> {
        let Self { nets, frames } = self;
        frames.into_iter().map(move |Pair { float, quantized }| {
            check_interrupt()?;
            Ok(Pair {
                float: nets.float.finish(float)?,
                quantized: nets.quantized.finish(quantized)?,
            })
        })
    }

    /// Takes every batch up to `stage`, and sums its inputs.
    fn moments(&mut self, stage: &Stage) -> Result<Moments> {
        let Self { nets, frames } = self;
        let (step, matrix) = stage.matrices[0];
        let addition =
            addition_after(nets.float.program(), step).filter(|_| stage.matrices.len() == 1);
        let mut moments = match addition {
            Some(_) => Moments::of_residual(matrix.outputs, matrix.inputs),
            None => Moments::of_inputs(matrix.inputs),
        };
        for Pair { float, quantized } in frames {
            check_interrupt()?;
            nets.quantized.run_to(quantized, step)?;
            let inputs = values(quantized, stage.input)?;
            if let Some((addition, stream)) = addition {
                nets.float.run_to(float, addition + 1)?;
                let residual = Residual {
                    before: values(quantized, stream)?,
                    reference: values(float, ValueId::of_step(addition))?,
                    bias: nets.float.bias(step),
                };
                moments.add_residual(inputs, residual);
            } else {
                nets.float.run_to(float, step)?;
                moments.add_inputs(inputs, values(float, stage.input)?);
            }
        }
        Ok(moments)
    }
}

fn values(frame: &Frame, id: ValueId) -> Result<&[f32]> {
    Ok(&frame.value(id).context("a step's operand has not been computed")?.values)
}

/// Sorts `matrices`, which are in the order of their steps, by the value that they take.
fn stages<'a>(program: &Program, matrices: &'a [QuantizedMatrix]) -> Result<Vec<Stage<'a>>> {
    let mut stages = Vec::<Stage>::new();
    for matrix in matrices {
        let step = program.steps.iter().position(|step| {
            matches!(&step.op, Op::Linear { matrix: MatrixWeights::Floats { weight, .. }, .. }
                if weight.name == matrix.name)
        });
        let step = step.with_context(|| format!("no step multiplies by {}", matrix.name))?;
        let input = program.steps[step].operands[0];
        match stages.last_mut().filter(|stage| stage.input == input) {
            Some(stage) => stage.matrices.push((step, matrix)),
            None => stages.push(Stage { input, matrices: vec![(step, matrix)] }),
        }
    }
    Ok(stages)
}

/// If the result of `step` is at once added to another value: the step that adds them, and that value.
fn addition_after(program: &Program, step: usize) -> Option<(usize, ValueId)> {
    let next = program.steps.get(step + 1).filter(|next| matches!(next.op, Op::Add))?;
    let result = ValueId::of_step(step);
    let other = next.operands.iter().find(|&&operand| operand != result)?;
    next.operands.contains(&result).then_some((step + 1, *other))
}
