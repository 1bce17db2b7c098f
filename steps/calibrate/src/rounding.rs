//! Chooses the grids and levels of rows, so that they act on some inputs as the given rows do.
//!
//! A row `q` costs `(t - q) A (t - q)ᵀ`, where `t` is its target and `A` the inputs' Hessian with a
//! little added to its diagonal. With `A = L Lᵀ` that is a sum of squares, of which the last holds
//! only the last weight, the one before it the last two, and so on. So weights are rounded from the
//! last to the first, each to make its square small, as in GPTQ.
//!
//! The weights that matter most come last in that order, so that the most others can make up for
//! them. A group stays together, which lets its grid be chosen by the error that it really leads to.

use std::ops::Range;

use crate::cholesky::Cholesky;
use crate::grid::{Ends, Format, Grid, TRIALS};
use crate::matrix::{View, add_product, add_scaled, ranges};
use crate::trial::{Scratch, Trial};

/// The most weights in one trial, whose time for each grows with their number.
const LONGEST_TILE: usize = 128;
/// How much more of a group is worth cutting off if it is longer than a tile.
const REACH_IN_LONG_GROUPS: f32 = 4.0;
/// The most passes over a row in search of single weights to move. Few move after the third.
const SWEEPS: usize = 3;

/// What all rows with the same inputs are rounded with.
pub(crate) struct Rounding<'a> {
    format: Format,
    hessian: &'a [f32],
    /// What is added to each value on the Hessian's diagonal.
    damping: Vec<f32>,
    /// The inputs, from the one that is rounded last to the one that is rounded first.
    order: Vec<usize>,
    /// The factor of the damped Hessian, in that order.
    factor: Cholesky,
    tiles: Vec<Tile>,
}

/// A group, or a part of a long one, with its block on the factor's diagonal.
struct Tile {
    places: Range<usize>,
    /// The block's diagonal.
    pivots: Vec<f32>,
    /// The squares of the pivots.
    costs: Vec<f32>,
    /// The block's columns, each divided by its pivot.
    feedback: Vec<f32>,
}

/// Rows of a matrix, on their grids.
pub(crate) struct Rounded {
    /// The level of each weight.
    pub levels: Vec<f32>,
    /// The grid of each group.
    pub grids: Vec<Grid>,
}

impl<'a> Rounding<'a> {
    /// For inputs with this `hessian`. `damping` is added to its diagonal.
    pub fn new(format: Format, hessian: &'a [f32], damping: Vec<f32>) -> Self {
        let (width, group) = (damping.len(), format.scheme.group);
        let diagonal = |input: usize| hessian[input * (width + 1)];
        let mut groups: Vec<Vec<usize>> = ranges(0..width, group).map(Vec::from_iter).collect();
        groups
            .iter_mut()
            .for_each(|inputs| inputs.sort_by(|&a, &b| diagonal(a).total_cmp(&diagonal(b))));
        let weight = |inputs: &[usize]| inputs.iter().map(|&input| diagonal(input)).sum::<f32>();
        groups.sort_by(|a, b| weight(a).total_cmp(&weight(b)));
        let order = groups.concat();

        let factor = Cholesky::new(width, |row, column| {
            let added = if row == column { damping[order[row]] } else { 0.0 };
            hessian[order[row] * width + order[column]] + added
        });
        let tiles = ranges(0..width, group).flat_map(|group| ranges(group, LONGEST_TILE));
        let tiles = tiles.map(|places| Tile::new(places, factor.lower())).collect();
        Self { format, hessian, damping, order, factor, tiles }
    }

    /// Rounds the rows `targets`.
    pub fn round(&self, targets: &[f32]) -> Rounded {
        let (width, group) = (self.order.len(), self.format.scheme.group);
        let in_order = targets.chunks(width).flat_map(|row| self.order.iter().map(|&at| row[at]));
        let sorted = self.round_in_order(&in_order.collect::<Vec<_>>());
        let mut rounded = Rounded { levels: sorted.levels.clone(), grids: sorted.grids.clone() };
        for start in (0..targets.len()).step_by(width) {
            for (place, &input) in self.order.iter().enumerate() {
                rounded.levels[start + input] = sorted.levels[start + place];
            }
            for place in (0..width).step_by(group) {
                let grid = sorted.grids[(start + place) / group];
                rounded.grids[(start + self.order[place]) / group] = grid;
            }
        }
        self.refine(targets, &mut rounded);
        rounded
    }

    /// Rounds rows whose weights are sorted by [`order`](Self::order).
    fn round_in_order(&self, targets: &[f32]) -> Rounded {
        let (width, group) = (self.order.len(), self.format.scheme.group);
        let mut levels = vec![0.0; targets.len()];
        let mut grids = vec![Grid::default(); targets.len() / group];
        let mut errors = vec![0.0; targets.len()];
        let mut scratch = Scratch::default();
        let long_groups: Vec<_> = match group > LONGEST_TILE {
            true => {
                ranges(0..targets.len(), group).map(|all| self.choose_grid(targets, all)).collect()
            }
            false => Vec::new(),
        };
        for tile in self.tiles.iter().rev() {
            let Tile { places, feedback, costs, .. } = tile;
            let done = places.end..width;
            let coupling = self.factor.lower().rows(done.clone()).columns(places.clone());
            let mut carried = View::new(&errors, width).columns(done).times(coupling);
            for (row, wanted) in carried.chunks_mut(places.len()).enumerate() {
                let own = row * width + places.start..row * width + places.end;
                tile.spread_back(wanted);
                add_scaled(wanted, 1.0, &targets[own.clone()]);
                let (candidates, ends) = match long_groups.get(own.start / group) {
                    Some(&(grid, ends)) => ([grid; TRIALS], ends.within(&own)),
                    None => self.format.grids(wanted, 1.0),
                };
                let trial = Trial { targets: wanted, feedback, costs, grids: &candidates, ends };
                let grid = trial.run(&mut scratch, &mut levels[own.clone()]);
                grids[own.start / group] = grid;
                own.for_each(|at| errors[at] = targets[at] - levels[at] * grid.scale);
            }
        }
        Rounded { levels, grids }
    }

    /// The grid for a group of several tiles, which must be known before the first is rounded. It is
    /// the best for rounding each weight alone. The ends are places in `targets`.
    fn choose_grid(&self, targets: &[f32], places: Range<usize>) -> (Grid, Ends) {
        let width = self.order.len();
        let (grids, ends) = self.format.grids(&targets[places.clone()], REACH_IN_LONG_GROUPS);
        let first = self.tiles.partition_point(|tile| tile.places.start < places.start % width);
        let costs = self.tiles[first..].iter().flat_map(|tile| &tile.costs);
        let mut losses = [0.0; TRIALS];
        for (target, cost) in targets[places.clone()].iter().zip(costs) {
            for (loss, grid) in losses.iter_mut().zip(&grids) {
                // Within its range a grid's error is even, as the feedback moves every weight.
                let level = target / grid.scale;
                let beyond = (level - grid.highest).max(grid.lowest - level).max(0.0);
                *loss += cost * grid.scale * grid.scale * (beyond * beyond + 1.0 / 12.0);
            }
        }
        let best = (0..TRIALS).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap_or(0);
        let placed = |end: Option<usize>| end.map(|at| places.start + at);
        (grids[best], Ends { lowest: placed(ends.lowest), highest: placed(ends.highest) })
    }

    /// Moves single weights to another level for as long as that lowers the cost of their row. The
    /// first weights were rounded before the errors of the others were known.
    fn refine(&self, targets: &[f32], rounded: &mut Rounded) {
        let (width, group) = (self.order.len(), self.format.scheme.group);
        let mut errors = rounded.values();
        add_scaled(&mut errors, -1.0, targets);
        let mut slopes: Vec<_> =
            errors.iter().zip(self.damping.iter().cycle()).map(|(e, d)| e * d).collect();
        add_product(
            &mut slopes,
            width,
            1.0,
            View::new(&errors, width),
            View::new(self.hessian, width),
        );
        let curvatures: Vec<_> =
            (0..width).map(|at| self.hessian[at * (width + 1)] + self.damping[at]).collect();

        let rows = rounded.levels.chunks_mut(width).zip(rounded.grids.chunks(width / group));
        for ((levels, grids), slopes) in rows.zip(slopes.chunks_mut(width)) {
            for _ in 0..SWEEPS {
                for (grid, places) in grids.iter().zip(ranges(0..width, group)) {
                    for at in places.clone() {
                        if 2.0 * slopes[at].abs() <= curvatures[at] * grid.scale {
                            continue;
                        }
                        let (old, step) = (levels[at], -slopes[at].signum());
                        let is_alone =
                            || levels[places.clone()].iter().filter(|&&l| l == old).count() == 1;
                        let holds_an_end =
                            (old == grid.lowest || old == grid.highest) && is_alone();
                        if holds_an_end || !(grid.lowest..=grid.highest).contains(&(old + step)) {
                            continue;
                        }
                        levels[at] += step;
                        add_scaled(slopes, step * grid.scale, &self.hessian[at * width..][..width]);
                        slopes[at] += step * grid.scale * self.damping[at];
                    }
                }
            }
        }
    }
}

impl Tile {
    fn new(places: Range<usize>, factor: View) -> Self {
        let count = places.len();
        let mut feedback =
            factor.rows(places.clone()).columns(places.clone()).transposed().to_vec();
        let pivots: Vec<_> = feedback.iter().step_by(count + 1).copied().collect();
        for (column, pivot) in feedback.chunks_mut(count).zip(&pivots) {
            column.iter_mut().for_each(|value| *value /= pivot);
        }
        let costs = pivots.iter().map(|pivot| pivot * pivot).collect();
        Self { places, pivots, costs, feedback }
    }

    /// Turns what earlier errors add to each of the tile's squares into the changes of its weights
    /// that would cancel it.
    fn spread_back(&self, carried: &mut [f32]) {
        let count = carried.len();
        for at in (0..count).rev() {
            let later = carried[at + 1..].iter().zip(&self.feedback[at * count + at + 1..]);
            let cancelled: f32 = later.map(|(change, share)| change * share).sum();
            carried[at] = carried[at] / self.pivots[at] - cancelled;
        }
    }
}

impl Ends {
    /// Those that lie in `places`, counted from its start.
    fn within(self, places: &Range<usize>) -> Self {
        let inside =
            |end: Option<usize>| end.filter(|at| places.contains(at)).map(|at| at - places.start);
        Self { lowest: inside(self.lowest), highest: inside(self.highest) }
    }
}

impl Rounded {
    /// The value of each weight.
    pub fn values(&self) -> Vec<f32> {
        let groups = self.levels.chunks(self.levels.len() / self.grids.len()).zip(&self.grids);
        groups.flat_map(|(levels, grid)| levels.iter().map(|level| level * grid.scale)).collect()
    }
}
