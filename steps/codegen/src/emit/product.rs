//! The loops over a product's blocks. Each block is finished while it is in the cache: whatever
//! is fused with the product, such as a bias, an activation or a residual, reads the sums there.

use std::collections::HashSet;

use super::index::{Affine, Index};
use super::kernel::{Kernel, Place};
use crate::fusion::Placement;
use crate::options::Profile;
use crate::program::{Op, PANEL, Product, ValueId};

/// The rows of the runtime's tiles.
const TILE_ROWS: usize = 6;
/// Weights up to this many stay in the second-level cache, so that short blocks cost nothing.
const CACHED_WEIGHTS: usize = 32 << 10;

/// The most rows and columns of a block of sums.
fn block_size(product: &Product, profile: Profile) -> (usize, usize) {
    let weights = product.taps.len() * product.depth * product.columns;
    let (most_rows, most_columns) = match profile {
        Profile::Host if product.is_depthwise => (18, 256),
        Profile::Host if weights <= CACHED_WEIGHTS => (48, 128),
        Profile::Host => (96, 128),
        Profile::Portable | Profile::Coral => (TILE_ROWS, 32),
    };
    let rows = product.row_count();
    let rows = rows.div_ceil(rows.div_ceil(most_rows)).next_multiple_of(TILE_ROWS);
    // Blocks of one width give the loops over them a constant length.
    let widths = (most_columns / 3..=most_columns).rev().filter(|width| width % PANEL == 0);
    let even = widths.into_iter().find(|&width| product.columns.is_multiple_of(width));
    match product.columns <= most_columns {
        true => (rows, product.columns),
        false => (rows, even.unwrap_or(most_columns)),
    }
}

impl Kernel<'_> {
    /// The product that is fused into the elementwise expression of these values.
    pub fn fused_product(&self, ids: &[ValueId]) -> Option<ValueId> {
        let mut seen = HashSet::new();
        let mut left = ids.to_vec();
        while let Some(id) = left.pop() {
            let value = &self.program[id];
            match value.op {
                _ if self.placements[id.0] != Placement::Fused || !seen.insert(id) => {}
                Op::Product(_) => return Some(id),
                Op::Map(_) | Op::Reshape => left.extend(&value.operands),
                _ => {}
            }
        }
        None
    }

    /// Computes the product `id`, and writes `body` for each of its elements. `whole` is the value that
    /// this fills in the product's own order, if there is one.
    pub fn product(
        &mut self,
        id: ValueId,
        whole: Option<ValueId>,
        body: &mut dyn FnMut(&mut Self, &Index),
    ) {
        let value = &self.program[id];
        let Op::Product(product) = &value.op else { unreachable!("only a product has blocks") };
        let (height, width) = block_size(product, self.profile);
        let stride = width.next_multiple_of(PANEL);
        self.origins.insert(if product.is_depthwise { "depthwise" } else { value.origin });
        let sums = self.memory.scratch(value.ty.element, height * stride);
        let sums = self.pointer(sums, true);
        let copy = whole.filter(|&whole| self.vector_unit.moves && self.is_copy_of(whole, id));
        self.braces("", |kernel| {
            kernel.declare_shape(product, stride);
            kernel.line(format!("int offsets[{height}];"));
            let outer_groups = if product.has_groups_last { 1 } else { product.groups };
            kernel.loops(&[outer_groups], &mut |kernel, outer| {
                kernel.blocks("row", product.row_count(), height, &mut |kernel, rows| {
                    kernel.line(format!("mk_offsets(&shape, row, {rows}, offsets);"));
                    kernel.loops(&[product.groups / outer_groups], &mut |kernel, inner| {
                        let group = outer[0].clone().plus(&inner[0], 1);
                        kernel.blocks("column", product.columns, width, &mut |kernel, columns| {
                            let block = Block { group: &group, rows, columns, sums: &sums, stride };
                            kernel.fill_block(id, product, &block);
                            let start = kernel.line_count();
                            kernel.read_block(id, product, &block, body);
                            if let Some(to) = copy {
                                kernel
                                    .with_vector_unit(start, |k| k.copy_block(to, product, &block));
                            }
                        });
                    });
                });
            });
        });
    }

    /// Whether `id` has the elements of `original`, in the same order.
    fn is_copy_of(&self, id: ValueId, original: ValueId) -> bool {
        let value = &self.program[id];
        let keeps = matches!(value.op, Op::Copy(_) | Op::Reshape);
        id == original || keeps && self.is_copy_of(value.operands[0], original)
    }

    fn declare_shape(&mut self, product: &Product, stride: usize) {
        let mut list = |name: &str, items: Vec<i64>| {
            let items: Vec<_> = items.iter().map(i64::to_string).collect();
            self.line(format!("static const int {name}[] = {{{}}};", items.join(", ")));
        };
        list("extents", product.rows.iter().map(|row| row.0 as i64).collect());
        list("steps", product.rows.iter().map(|row| row.1).collect());
        list("taps", product.taps.clone());
        let rank = product.rows.len();
        let tap_count = product.taps.len();
        let depth = product.depth;
        self.line(format!(
            "static const struct mk_shape shape = {{{rank}, extents, steps, {tap_count}, taps, {depth}, {stride}}};"
        ));
    }

    /// Writes a loop in which `start` goes through `0..total`. `body` gets the block's length.
    fn blocks(
        &mut self,
        start: &str,
        total: usize,
        step: usize,
        body: &mut dyn FnMut(&mut Self, &str),
    ) {
        let head = format!("for (int {start} = 0; {start} < {total}; {start} += {step})");
        self.braces(&head, |kernel| {
            if total <= step || total.is_multiple_of(step) {
                return body(kernel, &step.min(total).to_string());
            }
            let rest = format!("{total} - {start}");
            kernel.line(format!("const int {start}s = {rest} < {step} ? {rest} : {step};"));
            body(kernel, &format!("{start}s"));
        });
    }

    fn fill_block(&mut self, id: ValueId, product: &Product, block: &Block) {
        let program = self.program;
        let operands = &program[id].operands;
        let [left, right] = [0, 1].map(|place| {
            let buffer = self.memory.buffer_of(program, operands[place]);
            self.pointer(buffer, false)
        });
        let column = Affine::variable("column", product.columns);
        let in_left = Affine::default()
            .plus(block.group, product.group_step as i64)
            .plus(&column, product.is_depthwise.into());
        let in_right = Affine::default()
            .plus(block.group, (program[operands[1]].ty.count() / product.groups) as i64)
            .plus(&column, (product.taps.len() * product.depth) as i64);
        let function = if product.is_depthwise { "depthwise" } else { "product" };
        let element = program[operands[0]].ty.element;
        let Block { rows, columns, sums, .. } = block;
        self.line(format!(
            "mk_{function}_{element}(&shape, {left} + {in_left}, offsets, {rows}, {right} + {in_right}, {columns}, {sums});"
        ));
    }

    fn read_block(
        &mut self,
        id: ValueId,
        product: &Product,
        block: &Block,
        body: &mut dyn FnMut(&mut Self, &Index),
    ) {
        let element = self.program[id].ty.element;
        let Block { rows, columns, sums, stride, .. } = block;
        self.braces(&format!("for (int r = 0; r < {rows}; r++)"), |kernel| {
            let row = kernel.define_index("row + r", product.row_count());
            kernel.independent_turns();
            kernel.braces(&format!("for (int c = 0; c < {columns}; c++)"), |kernel| {
                let column = kernel.define_index("column + c", product.columns);
                let most = product.columns.min(*stride);
                kernel.begin_turn("c", &column.to_string(), columns, most);
                let index = Affine::default()
                    .plus(&Affine::variable("r", product.row_count()), *stride as i64)
                    .plus(&Affine::variable("c", most), 1);
                kernel.sum = Some(kernel.define(element, &format!("{sums}[{index}]")));
                kernel.reads.push((id, Place { pointer: sums.to_string(), element, index }));
                body(kernel, &Index::Flat(block.place(product, row, column)));
                kernel.sum = None;
            });
        });
    }

    /// Has the vector unit copy the sums of `block` to their places in `to`.
    fn copy_block(&mut self, to: ValueId, product: &Product, block: &Block) {
        let buffer = self.memory.buffer_of(self.program, to);
        let to = self.pointer(buffer, true);
        let row = Affine::variable("row", product.row_count());
        let at = block.place(product, row, Affine::variable("column", product.columns));
        let row_step = product.columns * if product.has_groups_last { product.groups } else { 1 };
        let Block { rows, columns, sums, stride, .. } = block;
        self.line(format!(
            "mk_copy_i32({columns}, {rows}, {to} + {at}, 1, {row_step}, {sums}, 1, {stride});"
        ));
    }
}

/// The block of sums that starts at the variables `row` and `column`.
struct Block<'a> {
    group: &'a Affine,
    /// How many rows it has, in C.
    rows: &'a str,
    /// How many columns it has, in C.
    columns: &'a str,
    /// The pointer to its sums.
    sums: &'a str,
    /// How far apart its rows lie.
    stride: usize,
}

impl Block<'_> {
    /// Where a sum of the block's group lies in the whole result.
    fn place(&self, product: &Product, row: Affine, column: Affine) -> Affine {
        let group = self.group.clone();
        let at = match product.has_groups_last {
            true => vec![row, group, column],
            false => vec![group, row, column],
        };
        Index::Each(at).flat(&product.shape())
    }
}
