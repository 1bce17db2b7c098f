//! The values and operations that a program is made of.

use mlkiln_stablehlo::{Tensor, Type};

use super::view::View;

/// A value's place in its [`Program`]. A value refers only to earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

/// A body of code. The outermost is block 0.
#[derive(Clone, Debug, Default)]
pub struct Block {
    pub number: usize,
    pub arguments: Vec<ValueId>,
    pub results: Vec<ValueId>,
}

/// The verified entry function.
#[derive(Debug, Default)]
pub struct Program {
    pub values: Vec<Value>,
    /// The body of the entry function. Its results are [copies](Op::Copy).
    pub main: Block,
    /// What each [`Op::Check`] is called, and where it stands.
    pub checks: Vec<String>,
}

impl std::ops::Index<ValueId> for Program {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.0]
    }
}

/// An operation with its operands, and the type of what it gives.
#[derive(Debug)]
pub struct Value {
    pub ty: Type,
    pub op: Op,
    pub operands: Vec<ValueId>,
    /// The [`Op::Result`]s of an operation that may have several. It then has no value itself.
    pub results: Vec<ValueId>,
    /// The number of the block that it belongs to.
    pub block: usize,
    /// Whether its block computes single elements, as the body of a reduction does.
    pub scalar: bool,
    /// The StableHLO operation that it came from.
    pub origin: &'static str,
}

/// How a value is computed.
#[derive(Debug)]
pub enum Op {
    /// An argument of a block.
    Argument,
    /// One result of the operation before it.
    Result(ValueId),
    Constant(Tensor),
    /// The index along a dimension.
    Iota(usize),
    /// A function of the operands' elements at the same index.
    Map(Scalar),
    View(View),
    Reshape,
    /// Operand 0 set into copies of the scalar operand 1, as `(start, step)` in each dimension.
    Pad(Vec<(usize, usize)>),
    Concatenate(usize),
    /// A part of operand 0 that starts at the other operands.
    DynamicSlice,
    /// Operand 0 with operand 1 written over it, starting at the other operands.
    DynamicUpdate,
    /// Windows of operand 0 at the indices in operand 1.
    Gather(Indexing),
    /// Inputs, then indices, then updates.
    Scatter(Indexing, Block),
    /// Inputs, then initial values. The dimensions that the results lack are the last ones.
    Reduce(Block),
    /// Sorts along the last dimension. One more result is room for two lists of indices.
    Sort(Block),
    /// An input, a source and an initial value, with the selecting and the combining block.
    SelectAndScatter(Vec<Window>, Block, Block),
    /// A tiled matrix product of `f32`s or of narrow integers, with operand 1 in panels.
    Product(Product),
    /// The operation's operand in a buffer of its own. With `true`, it may take over the operand's.
    Copy(bool),
    /// The condition and the body. Its operands are copies, which become its state.
    While(Block, Block),
    /// The branches. The last is taken for an index that is out of range.
    Case(Vec<Block>),
    /// Ends the run with this check's number unless its operand is true.
    Check(usize),
}

/// A function of single elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// The function `mk_NAME_TYPE` of the runtime, for the type of the first operand.
    Call(&'static str),
    Select,
    Convert,
    /// Between types of the same width.
    Bitcast,
}

/// How an index into a gather's result, or a scatter's update, leads to one into the operand.
#[derive(Debug)]
pub struct Indexing {
    /// The dimensions that select an index vector. The vector is the indices' last dimension.
    pub batch: Vec<usize>,
    /// One for each dimension of the operand.
    pub dimensions: Vec<Indexed>,
}

/// How a gather or a scatter indexes one dimension of its operand.
#[derive(Clone, Copy, Debug)]
pub struct Indexed {
    /// The component of the index vector that it starts at.
    pub start: Option<usize>,
    /// The dimension of the windows whose index is added to the start.
    pub offset: Option<usize>,
    /// The window's extent.
    pub size: usize,
}

/// A window along one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The dilation of the tensor that it slides over.
    pub base_dilation: usize,
    /// The padding before the first element.
    pub low: i64,
    /// The padding after the last element.
    pub high: i64,
}

/// The columns of one panel of a [`Product`]'s right operand.
pub const PANEL: usize = 16;

/// `result[g, row, n] = sum over tap and d of left[g * group_step + row + tap + d] * right[g, tap, d, n]`,
/// where rows and taps are offsets. That covers convolutions without copying their patches.
///
/// The right operand is packed as `[groups, panels, terms, PANEL]`. If it is `i8`, each two
/// neighbouring terms of a column lie side by side, and `depth` is even.
#[derive(Clone, Debug)]
pub struct Product {
    pub groups: usize,
    pub group_step: usize,
    /// The extent and the step of each dimension of rows.
    pub rows: Vec<(usize, i64)>,
    pub taps: Vec<i64>,
    pub depth: usize,
    /// The columns of one group.
    pub columns: usize,
    /// Whether the result is `[rows, groups, columns]`, as a convolution's is.
    pub has_groups_last: bool,
    /// Whether `n` is added to the place in `left` too, which has whole panels of channels.
    pub is_depthwise: bool,
}

impl Product {
    pub fn row_count(&self) -> usize {
        self.rows.iter().map(|(extent, _)| extent).product()
    }

    /// The shape of the result.
    pub fn shape(&self) -> Vec<usize> {
        match self.has_groups_last {
            true => vec![self.row_count(), self.groups, self.columns],
            false => vec![self.groups, self.row_count(), self.columns],
        }
    }
}

impl Op {
    /// Whether one element can be computed without the others.
    pub fn is_elemental(&self) -> bool {
        use Op::*;
        matches!(self, Iota(_) | Map(_) | View(_) | Reshape | Pad(_) | DynamicSlice | Gather(_))
    }

    /// The bodies of code that it holds.
    pub fn blocks(&self) -> Vec<&Block> {
        match self {
            Self::Scatter(_, body) | Self::Reduce(body) | Self::Sort(body) => vec![body],
            Self::SelectAndScatter(_, first, second) | Self::While(first, second) => {
                vec![first, second]
            }
            Self::Case(branches) => branches.iter().collect(),
            _ => Vec::new(),
        }
    }
}
