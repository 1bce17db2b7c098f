// Matrix products and convolutions. Four or more columns of f32 take the host's tiled kernel.
func.func @main() {
  %a = stablehlo.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %b = stablehlo.constant dense<[[1.0, 0.0, 2.0, -1.0], [0.0, 1.0, 1.0, 1.0]]> : tensor<2x4xf32>
  %0 = stablehlo.dot %a, %b : (tensor<2x2xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  check.expect_eq_const %0, dense<[[1.0, 2.0, 4.0, 1.0], [3.0, 4.0, 10.0, 1.0]]> : tensor<2x4xf32>
  %c = stablehlo.constant dense<[[100, 2], [100, -3]]> : tensor<2x2xi8>
  %1 = stablehlo.dot_general %c, %c, batching_dims = [1] x [0], contracting_dims = [0] x [1], precision = [DEFAULT, DEFAULT]
      : (tensor<2x2xi8>, tensor<2x2xi8>) -> tensor<2xi32>
  check.expect_eq_const %1, dense<[10200, 209]> : tensor<2xi32>

  // Spread, cut and padded, the input is 0 2 0 3 0 4 0 0.
  %x = stablehlo.constant dense<[[[1.0, 2.0, 3.0, 4.0]]]> : tensor<1x1x4xf32>
  %k = stablehlo.reshape %b : (tensor<2x4xf32>) -> tensor<2x1x4xf32>
  %2 = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[0, i, o]->[0, b, f],
      window = {stride = [3], pad = [[-1, 2]], lhs_dilate = [2], rhs_dilate = [2], reverse = [true]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x1x4xf32>, tensor<2x1x4xf32>) -> tensor<2x1x4xf32>
  check.expect_eq_const %2, dense<[[[0.0, 0.0, 0.0, 0.0]], [[4.0, 3.0, 11.0, -1.0]]]> : tensor<2x1x4xf32>

  %y = stablehlo.reshape %a : (tensor<2x2xf32>) -> tensor<1x2x2xf32>
  %3 = stablehlo.convolution(%y, %k) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 2 : i64} : (tensor<1x2x2xf32>, tensor<2x1x4xf32>) -> tensor<1x1x4xf32>
  check.expect_eq_const %3, dense<[[[1.0, 3.0, 8.0, 2.0]]]> : tensor<1x1x4xf32>
  %4 = "stablehlo.convolution"(%y, %k) {dimension_numbers = #stablehlo.conv<[f, b, 0]x[0, i, o]->[b, 0, f]>,
      batch_group_count = 2 : i64, feature_group_count = 1 : i64} : (tensor<1x2x2xf32>, tensor<2x1x4xf32>) -> tensor<1x1x4xf32>
  check.expect_eq_const %4, dense<[[[1.0, 2.0, 10.0, 1.0]]]> : tensor<1x1x4xf32>
  %5 = stablehlo.convolution(%y, %y) dim_numbers = [b, 0, f]x[i, 0, o]->[b, 0, f], window = {pad = [[1, 0]]}
      {batch_group_count = 1 : i64, feature_group_count = 2 : i64} : (tensor<1x2x2xf32>, tensor<1x2x2xf32>) -> tensor<1x2x2xf32>
  check.expect_eq_const %5, dense<[[[3.0, 8.0], [10.0, 20.0]]]> : tensor<1x2x2xf32>
  return
}
