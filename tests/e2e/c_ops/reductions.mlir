// Reductions over dimensions and windows, and what is built on them.
func.func @main() {
  %a = stablehlo.constant dense<[[1.0, 5.0, 3.0], [7.0, 1.0, 9.0]]> : tensor<2x3xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.reduce(%a init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<2x3xf32>, tensor<f32>) -> tensor<3xf32>
  check.expect_eq_const %0, dense<[8.0, 6.0, 12.0]> : tensor<3xf32>

  %places = stablehlo.iota dim = 1 : tensor<2x3xi32>
  %nowhere = stablehlo.constant dense<-1> : tensor<i32>
  %1:2 = stablehlo.reduce(%a init: %zero), (%places init: %nowhere) across dimensions = [1]
      : (tensor<2x3xf32>, tensor<2x3xi32>, tensor<f32>, tensor<i32>) -> (tensor<2xf32>, tensor<2xi32>)
  reducer(%x: tensor<f32>, %y: tensor<f32>) (%i: tensor<i32>, %j: tensor<i32>) {
    %keep = stablehlo.compare GE, %x, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
    %most = stablehlo.select %keep, %x, %y : tensor<i1>, tensor<f32>
    %at = stablehlo.select %keep, %i, %j : tensor<i1>, tensor<i32>
    stablehlo.return %most, %at : tensor<f32>, tensor<i32>
  }
  check.expect_eq_const %1#1, dense<[1, 2]> : tensor<2xi32>

  %2 = "stablehlo.reduce_window"(%a, %zero) <{window_dimensions = array<i64: 2, 2>, window_strides = array<i64: 2, 1>,
      base_dilations = array<i64: 2, 1>, window_dilations = array<i64: 1, 2>, padding = dense<[[1, 0], [0, 1]]> : tensor<2x2xi64>}> ({
  ^bb0(%x: tensor<f32>, %y: tensor<f32>):
    %sum = stablehlo.add %x, %y : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) : (tensor<2x3xf32>, tensor<f32>) -> tensor<2x2xf32>
  check.expect_eq_const %2, dense<[[4.0, 5.0], [16.0, 1.0]]> : tensor<2x2xf32>

  %3 = "stablehlo.select_and_scatter"(%a, %2, %zero) <{window_dimensions = array<i64: 1, 2>}> ({
  ^bb0(%x: tensor<f32>, %y: tensor<f32>):
    %keep = stablehlo.compare GE, %x, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %keep : tensor<i1>
  }, {
  ^bb0(%x: tensor<f32>, %y: tensor<f32>):
    %sum = stablehlo.add %x, %y : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) : (tensor<2x3xf32>, tensor<2x2xf32>, tensor<f32>) -> tensor<2x3xf32>
  check.expect_eq_const %3, dense<[[0.0, 9.0, 0.0], [16.0, 0.0, 1.0]]> : tensor<2x3xf32>

  %4 = "stablehlo.map"(%a, %3) <{dimensions = array<i64: 0, 1>}> ({
  ^bb0(%x: tensor<f32>, %y: tensor<f32>):
    %less = stablehlo.subtract %x, %y : tensor<f32>
    stablehlo.return %less : tensor<f32>
  }) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  check.expect_eq_const %4, dense<[[1.0, -4.0, 3.0], [-9.0, 1.0, 8.0]]> : tensor<2x3xf32>

  // The second epsilon is 16, as the bits of an f32.
  %5:3 = "stablehlo.batch_norm_training"(%a, %0, %0) <{epsilon = 0.0 : f32, feature_index = 1 : i64}>
      : (tensor<2x3xf32>, tensor<3xf32>, tensor<3xf32>) -> (tensor<2x3xf32>, tensor<3xf32>, tensor<3xf32>)
  check.expect_almost_eq_const %5#0, dense<[[0.0, 12.0, 0.0], [16.0, 0.0, 24.0]]> : tensor<2x3xf32>
  %6 = "stablehlo.batch_norm_inference"(%a, %0, %0, %5#1, %5#2) <{epsilon = 0x41800000 : f32, feature_index = 1 : i64}>
      : (tensor<2x3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  %normal = stablehlo.constant dense<[[3.2, 8.68328, 4.8], [12.8, 3.31672, 19.2]]> : tensor<2x3xf32>
  check.expect_almost_eq %6, %normal : tensor<2x3xf32>
  stablehlo.custom_call @check.expect_almost_eq(%6, %normal) : (tensor<2x3xf32>, tensor<2x3xf32>) -> ()
  return
}
