//! A module as the steps that the interpreter takes.

/// A module without its weights' values. It does not depend on the number of tokens.
#[derive(Clone, Debug)]
pub struct Program {
    /// The steps, in the module's order.
    pub steps: Vec<Step>,
    /// The width of the module's first input, which is [`ValueId::INPUT`]. A token id has width 1.
    pub input_width: usize,
    /// The module's first result. If that picks the largest of some scores, it is those scores.
    pub result: ValueId,
}

/// Names the input, the tokens' positions, or the result of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub(crate) usize);

impl ValueId {
    /// The module's first input: hidden states, or token ids.
    pub const INPUT: Self = Self(0);
    /// Each token's place in its window.
    pub const POSITIONS: Self = Self(1);

    /// The result of the step at `index`.
    pub fn of_step(index: usize) -> Self {
        Self(index + 2)
    }
}

/// One computation on the rows of all tokens.
#[derive(Clone, Debug)]
pub struct Step {
    /// The operation's location in the module. A fused MLP is five steps of one name.
    pub name: String,
    /// What it computes.
    pub op: Op,
    /// The values that it reads. Weights are not among them.
    pub operands: Vec<ValueId>,
    /// The value that it gives.
    pub result: ValueId,
    /// The width of its result.
    pub width: usize,
}

/// What a [`Step`] computes.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Op {
    /// A row times a matrix, which is loaded with a row for each output.
    Linear { matrix: MatrixWeights, bias: Option<WeightRef> },
    /// The row of a table that the operand numbers.
    Lookup { table: WeightRef },
    /// A row's values in the order that a weight lists.
    Permute { order: WeightRef },
    /// A row's values at these places.
    Pick { places: Vec<usize> },
    /// Scales each run that is as long as `gain` to a mean square of one, and then by `gain`.
    RmsNorm { gain: WeightRef, eps: f32 },
    /// A function of each value.
    Activation(Activation),
    /// The sum of two values.
    Add,
    /// The product of two values, element by element.
    Mul,
    /// Turns the two halves of each head. The operands are heads, sines and cosines.
    Rope,
    /// Causal attention. The operands are queries, keys and values.
    Attention { head_dim: usize, scale: f32 },
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(beta * x)`, which is SiLU for a beta of one.
    Swish(f32),
    /// GELU with the error function.
    Gelu,
    /// GELU as approximated with tanh.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
}

/// The weights that make up the matrix of an [`Op::Linear`].
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum MatrixWeights {
    /// One weight, which the module declares with a row for each output, or else for each input.
    Floats { weight: WeightRef, row_per_output: bool },
    /// Codes, scales and zeros with a row for each output. Zeros may be two to a byte.
    Packed { parts: [WeightRef; 3], bits: usize },
    /// 4-bit codes and zeros with a row for each two groups, and scales with one for each group.
    PackedByGroups { parts: [WeightRef; 3] },
}

/// A `top.Weight` of the module.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightRef {
    /// The weight's location in the module.
    pub name: String,
    /// The rows and columns that are declared, with all dimensions but the last taken together.
    pub size: [usize; 2],
}

impl Program {
    /// The width of a value.
    pub fn width(&self, value: ValueId) -> usize {
        match value {
            ValueId::INPUT => self.input_width,
            ValueId::POSITIONS => 1,
            ValueId(id) => self.steps[id - ValueId::of_step(0).0].width,
        }
    }
}
