//! Affine maps from the indices of a result to those of its operand.

use mlkiln_stablehlo::{Walk, strides};

/// The index into one dimension of the operand.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Axis {
    pub start: i64,
    /// Dimensions of the result, each with the factor of its index.
    pub steps: Vec<(usize, i64)>,
}

impl Axis {
    /// The index of `dimension`, as it is.
    pub fn along(dimension: usize) -> Self {
        Self::default().plus(dimension, 1)
    }

    pub fn plus(mut self, dimension: usize, step: usize) -> Self {
        self.steps.push((dimension, step as i64));
        self
    }
}

/// One axis for each dimension of the operand.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct View(pub Vec<Axis>);

impl View {
    /// Drops the steps along dimensions of `shape` that have only the index 0.
    pub fn without_idle_steps(mut self, shape: &[usize]) -> Self {
        self.0.iter_mut().for_each(|axis| axis.steps.retain(|&(along, _)| shape[along] > 1));
        self
    }

    /// This view of the result of `inner`, as a view of `inner`'s operand.
    pub fn through(&self, inner: &Self) -> Self {
        let compose = |axis: &Axis| {
            let mut composed = Axis { start: axis.start, steps: Vec::new() };
            for &(middle, factor) in &axis.steps {
                let outer = &self.0[middle];
                composed.start += outer.start * factor;
                composed
                    .steps
                    .extend(outer.steps.iter().map(|&(along, step)| (along, step * factor)));
            }
            composed
        };
        Self(inner.0.iter().map(compose).collect())
    }

    /// The path of a result with `rank` dimensions through an operand in row-major order.
    pub fn walk(&self, rank: usize, operand: &[usize]) -> Walk {
        let mut walk = Walk { start: 0, steps: vec![0; rank] };
        for (axis, stride) in self.0.iter().zip(strides(operand)) {
            walk.start += axis.start * stride;
            axis.steps.iter().for_each(|&(along, step)| walk.steps[along] += step * stride);
        }
        walk
    }
}
