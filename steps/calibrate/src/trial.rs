//! Rounds some weights of a row onto many grids at once, each weight making up for the errors of
//! those before it, and keeps the grid that ends with the least error.

use std::hint::black_box;

use multiversion::multiversion;

use crate::grid::{Ends, Grid, TRIALS};

type Lanes = [f32; TRIALS];

/// The weights of one row that are rounded together, from the last to the first.
pub(crate) struct Trial<'a> {
    /// The values that would be best, given all that has been rounded before.
    pub targets: &'a [f32],
    /// A row for each weight: how much of each later weight's error it makes up for.
    pub feedback: &'a [f32],
    /// What an error in each weight costs once the rest of the row has made up for it.
    pub costs: &'a [f32],
    pub grids: &'a [Grid; TRIALS],
    pub ends: Ends,
}

/// The memory that trials use, kept from one to the next.
#[derive(Default)]
pub(crate) struct Scratch {
    errors: Vec<Lanes>,
    levels: Vec<Lanes>,
}

impl Trial<'_> {
    /// Gives the best grid, and sets the `levels` on it.
    pub fn run(&self, scratch: &mut Scratch, levels: &mut [f32]) -> Grid {
        scratch.errors.resize(self.targets.len(), [0.0; TRIALS]);
        scratch.levels.resize(self.targets.len(), [0.0; TRIALS]);
        let losses = losses(self, scratch);
        let best = (0..TRIALS).min_by(|&a, &b| losses[a].total_cmp(&losses[b])).unwrap_or(0);
        levels.iter_mut().zip(&scratch.levels).for_each(|(level, all)| *level = all[best]);
        self.grids[best]
    }

    #[inline(always)]
    fn round(&self, Scratch { errors, levels }: &mut Scratch) -> Lanes {
        let count = self.targets.len();
        let scales = self.grids.map(|grid| grid.scale);
        let inverses = scales.map(f32::recip);
        let (lowest, highest) = (self.grids.map(|g| g.lowest), self.grids.map(|g| g.highest));
        let (mut least, mut greatest) = (highest, lowest);
        let mut losses = [0.0; TRIALS];
        // Without this and the other `black_box`, the compiler unrolls the loops over the lanes into
        // single numbers, which takes three times as long.
        let lanes = black_box(TRIALS).min(TRIALS);
        for at in (0..count).rev() {
            let (target, cost) = (self.targets[at], self.costs[at]);
            let mut sum = [target; TRIALS];
            for (error, share) in errors[at + 1..].iter().zip(&self.feedback[at * count + at + 1..])
            {
                for lane in 0..TRIALS {
                    sum[lane] += share * error[lane];
                }
            }
            let wanted = black_box(sum);
            let (level, error) = (&mut levels[at], &mut errors[at]);
            for lane in 0..lanes {
                let nearest = (wanted[lane] * inverses[lane]).round_ties_even();
                level[lane] = lesser(greater(nearest, lowest[lane]), highest[lane]);
            }
            for (place, end, reached) in
                [(self.ends.lowest, &lowest, &least), (self.ends.highest, &highest, &greatest)]
            {
                if place == Some(at) {
                    let missed = (0..TRIALS).filter(|&lane| reached[lane] != end[lane]);
                    missed.for_each(|lane| level[lane] = end[lane]);
                }
            }
            for lane in 0..lanes {
                let value = level[lane] * scales[lane];
                error[lane] = target - value;
                losses[lane] += cost * (wanted[lane] - value) * (wanted[lane] - value);
                least[lane] = lesser(least[lane], level[lane]);
                greatest[lane] = greater(greatest[lane], level[lane]);
            }
        }
        losses
    }
}

/// The error on each grid.
#[multiversion(targets("x86_64+avx2"))]
fn losses(trial: &Trial, scratch: &mut Scratch) -> Lanes {
    trial.round(scratch)
}

/// Like `f32::min`, but one instruction, as it makes no promise about NaN.
#[inline(always)]
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// Like `f32::max`, but one instruction, as it makes no promise about NaN.
#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}
