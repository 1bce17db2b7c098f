//! Calibration as a whole, on seeded matrices and inputs.

use std::io::Read;

use fastrand::Rng;
use mlkiln_tpu::DType;
use mlkiln_tpu::pack::{Scheme, Spread};

use crate::matrix::{View, add_scaled, dot};
use crate::stored::Codes;
use crate::{Calibrator, Format, Moments, Residual, StandIns};

const WIDTH: usize = 256;
const OUTPUTS: usize = 100;
const TOKENS: usize = 1024;

const W4: Format = format(4, 64, Spread::Asymmetric, DType::Bf16);

const fn format(bits: u8, group: usize, spread: Spread, scales: DType) -> Format {
    Format { scheme: Scheme { bits, group, spread }, scales }
}

/// Bell-shaped values with a deviation of about `size`.
fn noise(seed: u64, count: usize, size: f32) -> Vec<f32> {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| size * 2.0 * (random.f32() + random.f32() + random.f32() - 1.5)).collect()
}

fn weights() -> Vec<f32> {
    noise(1, OUTPUTS * WIDTH, 0.05)
}

/// Inputs that lie mostly in a few directions, as a model's do. All seeds share the directions.
fn inputs(seed: u64) -> Vec<f32> {
    let (shares, directions) = (noise(seed, TOKENS * 16, 1.0), noise(2, 16 * WIDTH, 0.25));
    let mut inputs = View::new(&shares, 16).times(View::new(&directions, WIDTH));
    add_scaled(&mut inputs, 1.0, &noise(seed + 1, TOKENS * WIDTH, 0.2));
    inputs
}

fn outputs(inputs: &[f32], matrix: &[f32]) -> Vec<f32> {
    View::new(inputs, WIDTH).times(View::new(matrix, WIDTH).transposed())
}

fn distance(mut values: Vec<f32>, wanted: &[f32]) -> f64 {
    add_scaled(&mut values, -1.0, wanted);
    dot(&values, &values)
}

/// The calibrated matrix and its bytes.
fn calibrated(format: Format, weights: &[f32], inputs: &[f32]) -> (Vec<f32>, Vec<u8>) {
    let mut moments = Moments::of_inputs(WIDTH);
    inputs.chunks(400 * WIDTH).for_each(|inputs| moments.add_inputs(inputs, inputs));
    let mut matrix = weights.to_vec();
    let bytes = Calibrator::new(&mut moments, TOKENS, format).quantize(&mut matrix, OUTPUTS);
    (matrix, bytes)
}

/// The squared error of `matrix` on `inputs`, and that of plain rounding.
fn errors(format: Format, weights: &[f32], matrix: &[f32], inputs: &[f32]) -> [f64; 2] {
    let plain = Codes::of(format, weights).values();
    [matrix, &plain].map(|matrix| distance(outputs(inputs, matrix), &outputs(inputs, weights)))
}

fn stand_ins(bytes: &[u8], format: Format) -> Vec<f32> {
    let mut floats = Vec::new();
    StandIns::new(bytes, format, WIDTH).read_to_end(&mut floats).unwrap();
    floats.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

#[test]
fn every_format_beats_plain_rounding_on_unseen_inputs_and_packs_to_the_chosen_codes() {
    let mut formats = vec![format(8, WIDTH, Spread::Signed, DType::Bf16)];
    for (bits, scales) in [(4, DType::Bf16), (4, DType::F16), (8, DType::Bf16), (8, DType::F16)] {
        for spread in [Spread::Asymmetric, Spread::Symmetric] {
            formats.extend([32, 128, WIDTH].map(|group| format(bits, group, spread, scales)));
        }
    }
    for format in formats {
        let (matrix, bytes) = calibrated(format, &weights(), &inputs(10));
        let [ours, plain] = errors(format, &weights(), &matrix, &inputs(20));
        assert!(ours < 0.4 * plain, "{format:?}: {ours} against {plain}");
        assert!(Codes::of(format, &stand_ins(&bytes, format)).values() == matrix, "{format:?}");
        assert!(bytes.len() < OUTPUTS * WIDTH * 5 / 4, "{format:?} left rows to plain rounding");
    }
}

#[test]
fn degenerate_inputs_and_weights_are_never_worse_than_plain_rounding() {
    let changed = |mut values: Vec<f32>, change: &dyn Fn(usize, f32) -> f32| {
        values.iter_mut().enumerate().for_each(|(at, value)| *value = change(at, *value));
        values
    };
    let all_inputs = [
        vec![0.0; TOKENS * WIDTH],
        inputs(10)[..WIDTH].repeat(TOKENS),
        changed(inputs(10), &|at, value| if at % WIDTH < 200 { 0.0 } else { value }),
        changed(inputs(10), &|at, value| if at % WIDTH == 7 { 1e6 * value } else { value }),
        changed(inputs(10), &|_, value| 1e-25 * value),
        changed(inputs(10), &|_, value| 1e18 * value),
    ];
    let all_weights = [
        weights(),
        changed(weights(), &|at, value| [0.0, 0.25, value.abs(), 1e-9 * value, value][at / 64 % 5]),
        Codes::of(W4, &weights()).values(),
    ];
    for (case, inputs) in all_inputs.iter().enumerate() {
        for weights in &all_weights {
            let (matrix, bytes) = calibrated(W4, weights, inputs);
            let [ours, plain] = errors(W4, weights, &matrix, inputs);
            assert!(ours <= plain, "case {case}: {ours} against {plain}");
            assert!(Codes::of(W4, &stand_ins(&bytes, W4)).values() == matrix, "case {case}");
        }
    }
}

#[test]
fn a_matrix_makes_up_for_the_error_that_the_residual_stream_has_gathered() {
    let (inputs, weights, bias) = (inputs(10), weights(), noise(3, OUTPUTS, 1.0));
    let earlier_error = outputs(&inputs, &noise(4, OUTPUTS * WIDTH, 0.02));
    let before = noise(5, TOKENS * OUTPUTS, 1.0);
    let mut wanted = outputs(&inputs, &weights);
    add_scaled(&mut wanted, 1.0, &earlier_error);
    let mut reference = wanted.clone();
    add_scaled(&mut reference, 1.0, &before);
    add_scaled(&mut reference, 1.0, &bias.repeat(TOKENS));

    let mut moments = Moments::of_residual(OUTPUTS, WIDTH);
    moments.add_residual(&inputs, Residual { before: &before, reference: &reference, bias: &bias });
    let mut matrix = weights;
    Calibrator::new(&mut moments, TOKENS, W4).quantize(&mut matrix, OUTPUTS);
    let left = distance(outputs(&inputs, &matrix), &wanted);
    assert!(left < 0.15 * dot(&earlier_error, &earlier_error), "{left}");
}

#[test]
fn rows_that_the_compiler_keeps_in_16_bits_keep_their_values() {
    let mut moments = Moments::of_inputs(WIDTH);
    moments.add_inputs(&inputs(10), &inputs(10));
    let mut matrix = weights();
    let bytes = Calibrator::new(&mut moments, TOKENS, W4).quantize(&mut matrix, 64);
    assert_eq!(matrix[64 * WIDTH..], weights()[64 * WIDTH..]);
    assert_eq!(stand_ins(&bytes, W4), matrix);
}

#[test]
fn the_bytes_do_not_depend_on_the_number_of_threads() {
    let with = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| calibrated(W4, &weights(), &inputs(10)).1)
    };
    assert!(with(1) == with(5));
}
