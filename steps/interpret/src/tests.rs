//! A small block, held against the same arithmetic in plain loops.

use anyhow::Result;

use crate::{Codes, Frame, History, Matrix, Net, Op, Rows, Stored, WeightRef, parse};

/// Four query heads and two others, of four values each.
const BLOCK: &str = r#"
%0 = "top.None"() : () -> none loc(unknown)
%1 = "top.Input"(%arg0) : (tensor<1x8x16xf32>) -> tensor<1x8x16xf32> loc("states")
%2 = "top.Input"(%arg1) : (tensor<1x1x8x8xf32>) -> tensor<1x1x8x8xf32> loc("mask")
%3 = "top.Weight"() : () -> tensor<16x8xf32> loc("k.weight")
%4 = "top.MatMul"(%1, %3, %0) : (tensor<1x8x16xf32>, tensor<16x8xf32>, none) -> tensor<1x8x8xf32> loc("k")
%5 = "top.Reshape"(%4) {shape = [1, -1, 2, 4]} : (tensor<1x8x8xf32>) -> tensor<1x8x2x4xf32> loc("heads")
%6 = "top.FAttention"(%1, %5, %5, %2, %0) {dim = 4 : i64, kv_head = 2 : i64, q_head = 4 : i64, scale = 5.0e-1 : f64} : (tensor<1x8x16xf32>) -> tensor<1x8x16xf32> loc("attention")
%7 = "top.Add"(%1, %6) : (tensor<1x8x16xf32>, tensor<1x8x16xf32>) -> tensor<1x8x16xf32> loc("sum")
return %7, %5 : tensor<1x8x16xf32>, tensor<1x8x2x4xf32> loc(unknown)
"#;

fn random(count: usize, width: usize) -> Rows {
    let mut random = fastrand::Rng::with_seed((count * width) as u64);
    Rows { width, values: (0..count * width).map(|_| random.f32() - 0.5).collect() }
}

fn read(weight: &WeightRef) -> Result<Stored> {
    let values = random(weight.size[0], weight.size[1]).values;
    Ok(Stored { matrix: Matrix::of_floats(weight.size, &values)?, transposed: false })
}

fn error(found: &Rows, expected: &Rows) -> f64 {
    found.total_error(expected) / expected.count() as f64
}

fn block() -> Net {
    Net::load(parse(BLOCK).unwrap(), read).unwrap()
}

fn in_plain_loops(x: &Rows, window: usize) -> Rows {
    let matrix = random(16, 8);
    let key = |token, at| (0..16).map(|i| x.row(token)[i] * matrix.row(i)[at]).sum::<f32>();
    let keys: Vec<Vec<_>> = (0..x.count()).map(|t| (0..8).map(|at| key(t, at)).collect()).collect();
    let mut result = x.clone();
    for (token, head) in (0..x.count()).flat_map(|token| (0..4).map(move |head| (token, head))) {
        let seen =
            keys[token / window * window..=token].iter().map(|key| &key[head / 2 * 4..][..4]);
        let query = &x.row(token)[head * 4..][..4];
        let score =
            |key: &[f32]| (key.iter().zip(query).map(|(k, q)| k * q).sum::<f32>() / 2.0).exp();
        let total: f32 = seen.clone().map(score).sum();
        for i in 0..4 {
            let mixed: f32 = seen.clone().map(|key| score(key) * key[i]).sum();
            result.values[token * 16 + head * 4 + i] += mixed / total;
        }
    }
    result
}

#[test]
fn windows_of_any_length_are_read_from_an_empty_context() {
    for (tokens, window) in [(1, 8), (3, 2), (600, 150), (131, 130)] {
        let x = random(tokens, 16);
        let error = error(&block().run(x.clone(), window).unwrap(), &in_plain_loops(&x, window));
        assert!(error < 1e-6, "{tokens} in windows of {window}: {error}");
    }
}

#[test]
fn tokens_after_a_history_get_what_they_would_in_one_window() {
    let x = random(150, 16);
    let mut history = History::default();
    let mut found = Rows::zeros(0, 16);
    for part in [0..9, 9..10, 10..149, 149..150] {
        let input = Rows { width: 16, values: x.values[part.start * 16..part.end * 16].to_vec() };
        found.values.extend(block().run_after(&mut history, input).unwrap().values);
    }
    assert!(found.count() == 150 && error(&found, &in_plain_loops(&x, 150)) < 1e-6);
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let [one, five] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| block().run(random(1100, 16), 300).unwrap().to_bytes())
    });
    assert!(one == five);
}

#[test]
fn a_run_can_stop_to_replace_a_matrix() {
    let mut net = block();
    let x = random(5, 16);
    let mut frame = Frame::new(x.clone(), 5);
    assert!(matches!(net.program().steps[0].op, Op::Linear { .. }));
    net.replace_matrix(0, Matrix::of_floats([8, 16], &[0.0; 128]).unwrap()).unwrap();
    net.run_to(&mut frame, 1).unwrap();
    assert_eq!(frame.value(net.program().steps[0].result), Some(&Rows::zeros(5, 8)));
    assert_eq!(net.finish(frame).unwrap(), x);
}

#[test]
fn codes_are_read_with_the_scale_and_zero_of_their_group() {
    let codes = vec![0x21, 0xF0, 0x88, 0x79];
    let codes = Codes { bits: 4, codes, scales: vec![1.0, 0.5], zeros: vec![0.0, 8.0] };
    let matrix = Matrix::quantized([2, 4], codes).unwrap();
    assert_eq!(matrix.to_floats(), [1.0, 2.0, 0.0, 15.0, 0.0, 0.0, 0.5, -0.5]);

    let stacked = matrix.above(Matrix::of_floats([1, 4], &[9.0; 4]).unwrap()).unwrap();
    let mut values = [0.0; 8];
    stacked.read_rows(1, &mut values);
    assert_eq!(values, [0.0, 0.0, 0.5, -0.5, 9.0, 9.0, 9.0, 9.0]);
}

#[test]
fn what_cannot_be_interpreted_is_named() {
    let refusal = |from, to| format!("{:#}", parse(&BLOCK.replace(from, to)).unwrap_err());
    assert!(refusal("top.Add", "top.Conv").contains("top.Conv at \"sum\""));
    assert!(refusal("%3, %0) :", "%3, %0) {do_relu = true} :").contains("do_relu = true"));
}

#[test]
fn a_mutated_module_is_refused_or_runs() {
    let mut random_numbers = fastrand::Rng::with_seed(1);
    let mut ran = 0;
    for _ in 0..3000 {
        let mut text = BLOCK.as_bytes().to_vec();
        for _ in 0..2 {
            let at = random_numbers.usize(..text.len());
            text[at] = text[random_numbers.usize(..text.len())];
        }
        let net =
            parse(str::from_utf8(&text).unwrap()).and_then(|program| Net::load(program, read));
        ran += usize::from(net.and_then(|net| net.run(random(5, 16), 4)).is_ok());
    }
    assert!((100..2900).contains(&ran), "{ran}");
}
