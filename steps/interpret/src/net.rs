//! A program with its weights, and the state of a run of it.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::attention::{History, attend};
use crate::matrix::Matrix;
use crate::product::linear;
use crate::program::{Op, Program, ValueId, WeightRef};
use crate::rows::Rows;
use crate::rowwise::{self, each_row};
use crate::weights::{StepWeights, Stored};

/// A piece that is ready to run.
#[derive(Clone, Debug)]
pub struct Net {
    program: Program,
    /// One for each step.
    weights: Vec<StepWeights>,
}

/// A run that has got to some step. It holds only the values that later steps read.
#[derive(Clone, Debug)]
pub struct Frame {
    /// By [`ValueId`]: the input, the positions, and a result for each step that has been taken.
    values: Vec<Option<Rows>>,
    windows: Vec<Range<usize>>,
    next_step: usize,
}

impl Frame {
    /// The frame before the first step. The rows of `input` are cut into windows of `window` tokens,
    /// of which the last may be shorter. No token sees another window.
    pub fn new(input: Rows, window: usize) -> Self {
        let windows: Vec<_> = crate::product::cut(0..input.count(), window).collect();
        let positions = Rows::of_numbers(windows.iter().flat_map(|window| 0..window.len() as u32));
        Self { values: vec![Some(input), Some(positions)], windows, next_step: 0 }
    }

    /// A value that has been computed, if a step yet to be taken reads it or it is the result.
    pub fn value(&self, id: ValueId) -> Option<&Rows> {
        self.values.get(id.0)?.as_ref()
    }

    fn operand(&self, id: ValueId) -> &Rows {
        self.value(id).expect("a value is kept until its last use")
    }
}

impl Net {
    /// Gives `program` its weights. `read` is asked for each as its step comes.
    pub fn load(
        program: Program,
        mut read: impl FnMut(&WeightRef) -> Result<Stored>,
    ) -> Result<Self> {
        let steps = program.steps.iter();
        let weights =
            steps.map(|step| StepWeights::load(step, program.width(step.operands[0]), &mut read));
        Ok(Self { weights: weights.collect::<Result<_>>()?, program })
    }

    /// The net's steps.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The matrix of the step at `index`: a linear's, with a row for each output, or a table.
    pub fn matrix(&self, index: usize) -> Option<&Matrix> {
        self.weights.get(index)?.matrix.as_ref()
    }

    /// The bias of the linear at `index`. Empty if it has none.
    pub fn bias(&self, index: usize) -> &[f32] {
        &self.weights[index].vector
    }

    /// Gives the step at `index` another matrix of the same size.
    pub fn replace_matrix(&mut self, index: usize, matrix: Matrix) -> Result<()> {
        let fits = self.matrix(index).is_some_and(|known| known.size() == matrix.size());
        ensure!(fits, "step {index} has no matrix of the size {:?}", matrix.size());
        self.weights[index].matrix = Some(matrix);
        Ok(())
    }

    /// The result for `input`, in windows as [`Frame::new`] cuts them.
    pub fn run(&self, input: Rows, window: usize) -> Result<Rows> {
        self.finish(Frame::new(input, window))
    }

    /// The result for the tokens of `input`, which follow those in `history` and are added to it.
    pub fn run_after(&self, history: &mut History, input: Rows) -> Result<Rows> {
        let count = input.count();
        let mut frame = Frame::new(input, count.max(1));
        let positions = (history.tokens..history.tokens + count).map(|position| position as u32);
        frame.values[ValueId::POSITIONS.0] = Some(Rows::of_numbers(positions));
        self.advance(&mut frame, self.program.steps.len(), Some(history))?;
        history.tokens += count;
        self.finish(frame)
    }

    /// Takes the steps before the one at `index` that `frame` has not taken yet. Nets of one program
    /// may take turns with a frame.
    pub fn run_to(&self, frame: &mut Frame, index: usize) -> Result<()> {
        self.advance(frame, index, None)
    }

    /// Takes the remaining steps, and gives the result.
    pub fn finish(&self, mut frame: Frame) -> Result<Rows> {
        self.advance(&mut frame, self.program.steps.len(), None)?;
        frame.values[self.program.result.0].take().context("the frame is another program's")
    }

    fn advance(
        &self,
        frame: &mut Frame,
        end: usize,
        mut history: Option<&mut History>,
    ) -> Result<()> {
        if let Some(input) = frame.value(ValueId::INPUT) {
            let expected = self.program.input_width;
            ensure!(
                input.width == expected,
                "the net takes {expected} values, not {}",
                input.width
            );
        }
        for index in frame.next_step..end {
            let step = &self.program.steps[index];
            let result = self.take_step(frame, index, history.as_deref_mut());
            frame.values.push(Some(result.with_context(|| format!("cannot run {}", step.name))?));
            frame.next_step += 1;
            for &operand in step.operands.iter().filter(|&&id| !self.outlives(id, index)) {
                frame.values[operand.0] = None;
            }
        }
        Ok(())
    }

    /// Whether a value is needed after the step at `index`.
    fn outlives(&self, value: ValueId, index: usize) -> bool {
        let mut later = self.program.steps[index + 1..].iter();
        value == self.program.result || later.any(|step| step.operands.contains(&value))
    }

    /// The first operand of the step at `index`, to be overwritten. It is copied if it is still needed.
    fn first_operand(&self, frame: &mut Frame, index: usize) -> Rows {
        let (&first, others) =
            self.program.steps[index].operands.split_first().expect("it has one");
        let is_needed = self.outlives(first, index) || others.contains(&first);
        frame.values[first.0]
            .take_if(|_| !is_needed)
            .unwrap_or_else(|| frame.operand(first).clone())
    }

    fn take_step(
        &self,
        frame: &mut Frame,
        index: usize,
        history: Option<&mut History>,
    ) -> Result<Rows> {
        let step = &self.program.steps[index];
        let StepWeights { matrix, vector } = &self.weights[index];
        let matrix = || matrix.as_ref().expect("linears and look-ups are loaded with a matrix");
        let first = step.operands[0];
        Ok(match step.op {
            Op::Linear { bias: None, .. } => linear(frame.operand(first), matrix()),
            Op::Linear { .. } => {
                each_row(linear(frame.operand(first), matrix()), |row, _| rowwise::add(row, vector))
            }
            Op::Lookup { .. } => rowwise::look_up(frame.operand(first), matrix())?,
            Op::Permute { .. } | Op::Pick { .. } => rowwise::permute(frame.operand(first), vector),
            Op::RmsNorm { eps, .. } => each_row(self.first_operand(frame, index), |row, _| {
                rowwise::rms_norm(row, vector, eps)
            }),
            Op::Activation(function) => each_row(self.first_operand(frame, index), |row, _| {
                rowwise::activate(row, function)
            }),
            Op::Add | Op::Mul => {
                let combine = if matches!(step.op, Op::Add) { rowwise::add } else { rowwise::mul };
                let result = self.first_operand(frame, index);
                let other = frame.operand(step.operands[1]);
                each_row(result, |row, token| combine(row, other.row(token)))
            }
            Op::Rope => {
                let heads = self.first_operand(frame, index);
                let [sines, cosines] = [1, 2].map(|at| frame.operand(step.operands[at]));
                each_row(heads, |row, token| {
                    rowwise::rope(row, sines.row(token), cosines.row(token))
                })
            }
            Op::Attention { head_dim, scale } => {
                let new = [1, 2].map(|at| frame.operand(step.operands[at]));
                let seen = history.map_or(new, |history| history.extend(step.result, new));
                attend(frame.operand(first), seen, &frame.windows, head_dim, scale)
            }
        })
    }
}
