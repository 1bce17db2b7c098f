//! The host's tiles, layouts and functions give what plain loops do, in the least memory.

use mlkiln_c::{Options, Profile, Trial, compare, generate};

use crate::c_models::{STRICT, array};
use crate::c_product_cases::module;

fn products_hold(profile: Profile, seed: u64, count: usize, flags: &[&str]) {
    let options = Options { fold: Some(true), ..Options::new("m", profile) };
    let folder = tempfile::tempdir().expect("a temporary folder");
    let trial = Trial::compile(module(seed, count), &options, flags, folder.path()).expect("C");
    let source = std::fs::read_to_string(folder.path().join("m.c")).expect("the source");
    assert!(source.contains("mk_product_i16(&shape") && source.contains("mk_depthwise_i16(&shape"));
    assert_eq!(trial.interface.checks.len(), 2 * count);
    trial.run(&[]).expect("the sums are equal");
}

#[test]
fn tiles_of_floats_and_of_bytes_are_exact_and_stay_within_their_buffers() {
    let strict = [&STRICT[..], &["-O0"]].concat();
    products_hold(Profile::Host, 1, 24, &strict);
    products_hold(Profile::Host, 2, 10, &["-O0", "-DMLKILN_MAX_VECTOR_BITS=128"]);
    products_hold(Profile::Portable, 3, 10, &["-O0", "-Wall", "-Wextra", "-Werror", "-pedantic"]);
}

/// A convolution whose result, which lies with its channels last, passes through each op that
/// keeps that order.
const LAYOUTS: &str = r#"
func.func @main(%x: tensor<2x3x6x40xf32>, %w: tensor<12x3x1x1xf32>) -> (tensor<2x24x8x41xf32>, tensor<2x12x240xf32>,
    tensor<2x12x3x40xf32>, tensor<2x12xf32>, tensor<2x12x6xf32>, tensor<2x12x6x40xf32>) {
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<2x3x6x40xf32>, tensor<12x3x1x1xf32>) -> tensor<2x12x6x40xf32>
  %t = stablehlo.tanh %c : tensor<2x12x6x40xf32>
  %e = chlo.erf %c : tensor<2x12x6x40xf32> -> tensor<2x12x6x40xf32>
  %both = stablehlo.concatenate %t, %e, dim = 1 : (tensor<2x12x6x40xf32>, tensor<2x12x6x40xf32>) -> tensor<2x24x6x40xf32>
  %one = stablehlo.constant dense<1.0> : tensor<f32>
  %padded = stablehlo.pad %both, %one, low = [0, 0, 2, 0], high = [0, 0, 0, 1], interior = [0, 0, 0, 0]
      : (tensor<2x24x6x40xf32>, tensor<f32>) -> tensor<2x24x8x41xf32>
  %flat = stablehlo.reshape %c : (tensor<2x12x6x40xf32>) -> tensor<2x12x240xf32>
  %gates = stablehlo.logistic %flat : tensor<2x12x240xf32>
  %rows = stablehlo.constant dense<[5, 0, 5]> : tensor<3xi32>
  %picked = "stablehlo.gather"(%c, %rows) <{dimension_numbers = #stablehlo.gather<offset_dims = [0, 1, 3], collapsed_slice_dims = [2],
      start_index_map = [2], index_vector_dim = 1>, slice_sizes = array<i64: 2, 12, 1, 40>}> : (tensor<2x12x6x40xf32>, tensor<3xi32>) -> tensor<2x12x3x40xf32>
  %sums = stablehlo.reduce(%t init: %one) applies stablehlo.add across dimensions = [2, 3] : (tensor<2x12x6x40xf32>, tensor<f32>) -> tensor<2x12xf32>
  %split = stablehlo.reshape %c : (tensor<2x12x6x40xf32>) -> tensor<2x3x4x6x40xf32>
  %swapped = stablehlo.transpose %split, dims = [0, 2, 1, 3, 4] : (tensor<2x3x4x6x40xf32>) -> tensor<2x4x3x6x40xf32>
  %shuffled = stablehlo.reshape %swapped : (tensor<2x4x3x6x40xf32>) -> tensor<2x12x6x40xf32>
  %grown = stablehlo.exponential %shuffled : tensor<2x12x6x40xf32>
  %plain = stablehlo.concatenate %x, %x, %x, %x, dim = 1 : (tensor<2x3x6x40xf32>, tensor<2x3x6x40xf32>, tensor<2x3x6x40xf32>, tensor<2x3x6x40xf32>) -> tensor<2x12x6x40xf32>
  %most = stablehlo.reduce(%plain init: %one) applies stablehlo.maximum across dimensions = [3] : (tensor<2x12x6x40xf32>, tensor<f32>) -> tensor<2x12x6xf32>
  return %padded, %gates, %picked, %sums, %most, %grown : tensor<2x24x8x41xf32>, tensor<2x12x240xf32>,
      tensor<2x12x3x40xf32>, tensor<2x12xf32>, tensor<2x12x6xf32>, tensor<2x12x6x40xf32>
}"#;

#[test]
fn a_result_with_its_channels_last_keeps_its_values_through_other_ops() {
    let inputs = [
        array(&[2, 3, 6, 40], |at| 2.0 * (at as f64).sin()),
        array(&[12, 3, 1, 1], |at| (3.0 * at as f64).cos()),
    ];
    let [host, portable] = [Profile::Host, Profile::Portable].map(|profile| {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let flags = ["-Wall", "-Wextra", "-Werror", "-pedantic"];
        let trial = Trial::compile(LAYOUTS, &Options::new("m", profile), &flags, folder.path());
        trial.and_then(|trial| trial.run(&inputs)).expect("it runs")
    });
    assert_eq!(host.len(), 6);
    for (got, expected) in host.iter().zip(&portable) {
        compare(got, expected, 1e-5).unwrap();
    }
}

#[test]
fn the_arena_is_close_to_the_most_that_is_alive_at_once_whatever_the_types() {
    for seed in 0..4 {
        let options = Options { fold: Some(true), ..Options::new("m", Profile::Host) };
        let model = generate(module(seed, 8), &options).unwrap();
        let header = str::from_utf8(&model.files["m.h"]).unwrap();
        let [live, arena] = ["M_LIVE_BYTES ", "M_ARENA_BYTES "].map(|name| {
            header.split_once(name).unwrap().1.lines().next().unwrap().parse::<f64>().unwrap()
        });
        assert!(header.contains("int16_t i16[") && header.contains("float f32["), "{header}");
        assert!(live <= arena && arena <= 1.15 * live, "{arena} for {live}");
    }
}

#[test]
fn the_hosts_logarithm_is_within_two_units_in_the_last_place_over_all_magnitudes() {
    let odd = [0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE, 1e-45];
    let near_one = (0x3f00_0000..0x4000_0000).step_by(997).map(f32::from_bits);
    let all = (0..u32::MAX).step_by(100_003).map(f32::from_bits);
    let values: Vec<_> = odd.into_iter().chain(near_one).chain(all).map(f64::from).collect();
    let ty = format!("tensor<{}xf32>", values.len());
    let text = format!(
        "func.func @main(%x: {ty}) -> {ty} {{\n%y = stablehlo.log %x : {ty}\nreturn %y : {ty}\n}}"
    );
    let folder = tempfile::tempdir().unwrap();
    let trial = Trial::compile(text, &Options::new("m", Profile::Host), &[], folder.path());
    let got = trial.unwrap().run(&[array(&[values.len()], |at| values[at])]).unwrap().remove(0);
    for (at, value) in values.iter().enumerate() {
        let [got, exact] = [got.get(at).to_f64() as f32, value.ln() as f32];
        let is_close = got.to_bits().abs_diff(exact.to_bits()) <= 2 * u32::from(exact.is_normal());
        assert!(is_close || got.is_nan() && exact.is_nan(), "log({value}) is {exact}, not {got}");
    }
}

#[test]
fn a_shuffle_of_channels_takes_no_division() {
    let text = "func.func @main(%x: tensor<3x10xf32>) -> tensor<3x10xf32> {
      %a = stablehlo.reshape %x : (tensor<3x10xf32>) -> tensor<3x2x5xf32>
      %b = stablehlo.transpose %a, dims = [0, 2, 1] : (tensor<3x2x5xf32>) -> tensor<3x5x2xf32>
      %c = stablehlo.reshape %b : (tensor<3x5x2xf32>) -> tensor<3x10xf32>
      return %c : tensor<3x10xf32>
    }";
    let folder = tempfile::tempdir().unwrap();
    let trial = Trial::compile(text, &Options::new("m", Profile::Host), &["-O0"], folder.path());
    let got = trial.unwrap().run(&[array(&[3, 10], |at| at as f64)]).unwrap();
    let expected = array(&[3, 10], |at| (at / 10 * 10 + at % 2 * 5 + at % 10 / 2) as f64);
    compare(&got[0], &expected, 0.0).unwrap();
    assert!(!std::fs::read_to_string(folder.path().join("m.c")).unwrap().contains(" % "));
}

#[test]
fn weights_that_several_products_share_are_stored_once() {
    let ty = "tensor<20x20xf32>";
    let weights = "0000803F".repeat(399);
    let bytes = |steps: usize| {
        let step = |n| format!("%x{} = stablehlo.dot %x{n}, %w : ({ty}, {ty}) -> {ty}\n", n + 1);
        let text = format!(
            "func.func @main(%x0: {ty}) -> {ty} {{
            %w = stablehlo.constant dense<\"0x00000000{weights}\"> : {ty}
            {}return %x{steps} : {ty}\n}}",
            (0..steps).map(step).collect::<String>()
        );
        generate(text, &Options::new("m", Profile::Host)).unwrap().interface.constant_bytes
    };
    assert_eq!([bytes(1), bytes(5)], [20 * 32 * 4; 2]);
}
