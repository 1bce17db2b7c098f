// Operations that only move elements, in the pretty and the generic form.
func.func @main() {
  %row = stablehlo.iota dim = 0 : tensor<6xi32>
  %a = stablehlo.reshape %row : (tensor<6xi32>) -> tensor<2x3xi32>
  %0 = "stablehlo.transpose"(%a) <{permutation = array<i64: 1, 0>}> : (tensor<2x3xi32>) -> tensor<3x2xi32>
  %1 = stablehlo.reverse %0, dims = [0] : tensor<3x2xi32>
  check.expect_eq_const %1, dense<[[2, 5], [1, 4], [0, 3]]> : tensor<3x2xi32>
  %2 = stablehlo.slice %a [1:2, 0:3:2] : (tensor<2x3xi32>) -> tensor<1x2xi32>
  %3 = stablehlo.broadcast_in_dim %2, dims = [1, 0] : (tensor<1x2xi32>) -> tensor<2x2xi32>
  check.expect_eq_const %3, dense<[[3, 3], [5, 5]]> : tensor<2x2xi32>
  %fill = stablehlo.constant dense<9> : tensor<i32>
  %4 = stablehlo.pad %a, %fill, low = [1, -1], high = [-1, 1], interior = [0, 1] : (tensor<2x3xi32>, tensor<i32>) -> tensor<2x5xi32>
  check.expect_eq_const %4, dense<[[9, 9, 9, 9, 9], [9, 1, 9, 2, 9]]> : tensor<2x5xi32>
  %none = stablehlo.constant dense<> : tensor<2x0xi32>
  %5 = stablehlo.concatenate %3, %none, %a, dim = 1 : (tensor<2x2xi32>, tensor<2x0xi32>, tensor<2x3xi32>) -> tensor<2x5xi32>
  check.expect_eq_const %5, dense<[[3, 3, 0, 1, 2], [5, 5, 3, 4, 5]]> : tensor<2x5xi32>
  %6 = stablehlo.get_dimension_size %5, dim = 1 : (tensor<2x5xi32>) -> tensor<i32>
  %7 = stablehlo.broadcast %6, sizes = [2] : (tensor<i32>) -> tensor<2xi32>
  check.expect_eq_const %7, dense<5> : tensor<2xi32>

  %shape = stablehlo.constant dense_resource<shape> : tensor<2xi32>
  %8 = stablehlo.dynamic_iota %shape, dim = 1 : (tensor<2xi32>) -> tensor<3x2xi32>
  %9 = stablehlo.dynamic_reshape %row, %shape : (tensor<6xi32>, tensor<2xi32>) -> tensor<3x2xi32>
  %10 = stablehlo.dynamic_broadcast_in_dim %shape, %shape, dims = [1] : (tensor<2xi32>, tensor<2xi32>) -> tensor<3x2xi32>
  %11 = stablehlo.add %8, %9 : tensor<3x2xi32>
  %12 = stablehlo.multiply %11, %10 : tensor<3x2xi32>
  check.expect_eq_const %12, dense<[[0, 4], [6, 8], [12, 12]]> : tensor<3x2xi32>
  return
}

{-# dialect_resources: { builtin: { shape: "0x040000000300000002000000" } } #-}
