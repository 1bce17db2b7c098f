//! What the scores of a model's last net say about the next token.

use multiversion::multiversion;
use rayon::prelude::*;

use crate::rows::Rows;
use crate::simd::{dot, exponentiate, largest};

/// A score is kept as its distance below the best one, in 16 bits with this many steps to a nat.
/// That reaches down to a chance of 1e-14, and the rounding adds about 1e-8 to a KL divergence.
const STEPS_PER_NAT: f32 = 2048.0;
/// The bytes before a position's distances, which hold its best token.
const HEADER: usize = 4;

/// A model's distribution of the next token at some positions, in a form that can be stored.
pub struct Predictions {
    /// For each position the best token, then a distance for every token; all little-endian.
    pub bytes: Vec<u8>,
}

/// How a model's prediction at one position compares with a reference's.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// KL(reference ‖ model), in nats.
    pub kl: f64,
    /// Whether both prefer the same token.
    pub agrees: bool,
    /// The model's negative log-likelihood of the token that came next.
    pub surprise: f64,
}

/// The token with the highest score, or the first of several. None if a score is not finite.
pub(crate) fn best_token(scores: &[f32]) -> Option<u32> {
    let best = largest(scores);
    let is_finite = scores.iter().fold(true, |all, score| all & score.is_finite());
    scores.iter().position(|score| *score == best).filter(|_| is_finite).map(|token| token as u32)
}

impl Predictions {
    /// The bytes of one position, for so many tokens in the vocabulary.
    pub fn size_of_one(vocabulary: usize) -> usize {
        HEADER + 2 * vocabulary
    }

    /// The predictions in `scores`, and the negative log-likelihood of each of the `next` tokens.
    /// That is NaN where a score is not finite.
    pub fn of(scores: &Rows, next: &[u32]) -> (Self, Vec<f64>) {
        let size = Self::size_of_one(scores.width);
        let mut bytes = vec![0; scores.count() * size];
        let positions = bytes.par_chunks_mut(size).zip(scores.values.par_chunks(scores.width));
        let surprises = positions.zip(next).map(|((bytes, scores), &next)| {
            let Some(best) = best_token(scores) else { return f64::NAN };
            let highest = scores[best as usize];
            bytes[..HEADER].copy_from_slice(&best.to_le_bytes());
            write_distances(scores, highest, &mut bytes[HEADER..]);
            log_sum(&mut scores.to_vec(), highest) - f64::from(scores[next as usize] - highest)
        });
        let surprises = surprises.collect();
        (Self { bytes }, surprises)
    }

    /// Holds each row of `scores` against these predictions. A row with a score that is not finite
    /// gets NaN.
    pub fn compare(&self, mut scores: Rows, next: &[u32]) -> Vec<Comparison> {
        let references = self.bytes.par_chunks(Self::size_of_one(scores.width));
        let positions = references.zip(scores.values.par_chunks_mut(scores.width)).zip(next);
        positions.map(|((reference, scores), &next)| compare(reference, scores, next)).collect()
    }
}

fn compare(reference: &[u8], scores: &mut [f32], next: u32) -> Comparison {
    let Some(best) = best_token(scores) else {
        return Comparison { kl: f64::NAN, agrees: false, surprise: f64::NAN };
    };
    let highest = scores[best as usize];
    let next_score = f64::from(scores[next as usize] - highest);
    let mut chances = vec![0.0; scores.len()];
    read_distances(&reference[HEADER..], &mut chances);
    let gaps: Vec<_> = chances.iter().zip(&*scores).map(|(a, b)| a - (b - highest)).collect();
    let reference_sum = f64::from(exponentiate(&mut chances, 0.0));
    let mean_gap = f64::from(dot(&chances, &gaps)) / reference_sum;
    let log_sum = log_sum(scores, highest);
    Comparison {
        kl: mean_gap - reference_sum.ln() + log_sum,
        agrees: reference[..HEADER] == best.to_le_bytes(),
        surprise: log_sum - next_score,
    }
}

/// The logarithm of the sum of e to each score less `highest`. It overwrites the scores.
fn log_sum(scores: &mut [f32], highest: f32) -> f64 {
    f64::from(exponentiate(scores, highest)).ln()
}

#[multiversion(targets("x86_64+avx2"))]
fn write_distances(scores: &[f32], highest: f32, bytes: &mut [u8]) {
    /// Adding this leaves a float's nearest whole number in its lowest bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    for (place, score) in bytes.as_chunks_mut().0.iter_mut().zip(scores) {
        let steps = ((highest - score) * STEPS_PER_NAT).clamp(0.0, u16::MAX.into());
        *place = ((steps + ROUNDER).to_bits() as u16).to_le_bytes();
    }
}

/// Fills `scores` with those that the distances stand for, of which the best is zero.
#[multiversion(targets("x86_64+avx2"))]
fn read_distances(bytes: &[u8], scores: &mut [f32]) {
    for (score, steps) in scores.iter_mut().zip(bytes.as_chunks().0) {
        *score = f32::from(u16::from_le_bytes(*steps)) / -STEPS_PER_NAT;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_chances(scores: &[f32]) -> Vec<f64> {
        let sum: f64 = scores.iter().map(|score| f64::from(*score).exp()).sum();
        scores.iter().map(|score| f64::from(*score) - sum.ln()).collect()
    }

    #[test]
    fn the_figures_are_those_of_their_definitions() {
        let mut random = fastrand::Rng::with_seed(1);
        let reference: Vec<_> = (0..5003).map(|_| random.f32() * 80.0 - 50.0).collect();
        let built: Vec<_> = reference.iter().map(|score| score + 7.0 + random.f32()).collect();
        let [p, q] = [&reference, &built].map(|scores| log_chances(scores));
        let kl: f64 = p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum();

        let rows = |values: &[f32]| Rows { width: values.len(), values: values.to_vec() };
        let (predictions, surprises) = Predictions::of(&rows(&reference), &[9]);
        let found = predictions.compare(rows(&built), &[9])[0];
        assert!((surprises[0] + p[9]).abs() < 1e-4 && (found.surprise + q[9]).abs() < 1e-4);
        assert!(kl > 0.01 && (found.kl - kl).abs() < 2e-5, "{} {kl}", found.kl);
        let itself = predictions.compare(rows(&reference), &[9])[0];
        assert!(itself.agrees && itself.kl.abs() < 1e-6, "{itself:?}");
        assert!(predictions.compare(rows(&[f32::NAN; 5003]), &[9])[0].kl.is_nan());
    }
}
