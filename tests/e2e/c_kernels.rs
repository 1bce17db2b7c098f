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
