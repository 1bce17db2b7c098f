// Indices that come from data: starts are clamped, and updates that fall outside are dropped.
func.func @main() {
  %a = stablehlo.constant dense<[[0, 1, 2], [3, 4, 5]]> : tensor<2x3xi32>
  %below = stablehlo.constant dense<-9223372036854775808> : tensor<i64>
  %above = stablehlo.constant dense<4294967296> : tensor<i64>
  %0 = stablehlo.dynamic_slice %a, %below, %above, sizes = [1, 2] : (tensor<2x3xi32>, tensor<i64>, tensor<i64>) -> tensor<1x2xi32>
  check.expect_eq_const %0, dense<[[1, 2]]> : tensor<1x2xi32>
  %1 = stablehlo.dynamic_update_slice %a, %0, %above, %below : (tensor<2x3xi32>, tensor<1x2xi32>, tensor<i64>, tensor<i64>) -> tensor<2x3xi32>
  check.expect_eq_const %1, dense<[[0, 1, 2], [1, 2, 5]]> : tensor<2x3xi32>

  // One element, whose index has to be divided on its way through a reshape.
  %turned = stablehlo.transpose %1, dims = [1, 0] : (tensor<2x3xi32>) -> tensor<3x2xi32>
  %flat = stablehlo.reshape %turned : (tensor<3x2xi32>) -> tensor<6xi32>
  %three = stablehlo.constant dense<3> : tensor<i32>
  %one = stablehlo.dynamic_slice %flat, %three, sizes = [1] : (tensor<6xi32>, tensor<i32>) -> tensor<1xi32>
  %twice = stablehlo.concatenate %one, %one, dim = 0 : (tensor<1xi32>, tensor<1xi32>) -> tensor<2xi32>
  check.expect_eq_const %twice, dense<2> : tensor<2xi32>

  %starts = stablehlo.constant dense<[[-1], [200]]> : tensor<2x1xi16>
  %2 = "stablehlo.gather"(%a, %starts) <{slice_sizes = array<i64: 1, 2>, dimension_numbers = #stablehlo.gather<
      offset_dims = [0], operand_batching_dims = [0], start_indices_batching_dims = [0], start_index_map = [1], index_vector_dim = 1>}>
      : (tensor<2x3xi32>, tensor<2x1xi16>) -> tensor<2x2xi32>
  check.expect_eq_const %2, dense<[[0, 4], [1, 5]]> : tensor<2x2xi32>

  %columns = stablehlo.constant dense<[1, 255, 1]> : tensor<3xui8>
  %3 = "stablehlo.scatter"(%a, %columns, %a) <{scatter_dimension_numbers = #stablehlo.scatter<
      update_window_dims = [0], inserted_window_dims = [1], scatter_dims_to_operand_dims = [1], index_vector_dim = 1>}> ({
  ^bb0(%old: tensor<i32>, %new: tensor<i32>):
    %sum = stablehlo.add %old, %new : tensor<i32>
    stablehlo.return %sum : tensor<i32>
  }) : (tensor<2x3xi32>, tensor<3xui8>, tensor<2x3xi32>) -> tensor<2x3xi32>
  check.expect_eq_const %3, dense<[[0, 3, 2], [3, 12, 5]]> : tensor<2x3xi32>

  %keys = stablehlo.constant dense<[2.0, -1.0, 2.0, 7.0, -1.0]> : tensor<5xf32>
  %places = stablehlo.iota dim = 0 : tensor<5xi32>
  %4:2 = "stablehlo.sort"(%keys, %places) <{dimension = 0 : i64, is_stable = true}> ({
  ^bb0(%k: tensor<f32>, %l: tensor<f32>, %p: tensor<i32>, %q: tensor<i32>):
    %less = stablehlo.compare LT, %k, %l : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) : (tensor<5xf32>, tensor<5xi32>) -> (tensor<5xf32>, tensor<5xi32>)
  check.expect_eq_const %4#1, dense<[1, 4, 0, 2, 3]> : tensor<5xi32>
  %values, %indices = chlo.top_k(%keys, k = 3) : tensor<5xf32> -> (tensor<3xf32>, tensor<3xi32>)
  check.expect_eq_const %indices, dense<[3, 0, 2]> : tensor<3xi32>
  %5:2 = stablehlo.custom_call @mhlo.topk(%keys) {mhlo.attributes = {k = 2 : i64}} : (tensor<5xf32>) -> (tensor<2xf32>, tensor<2xi32>)
  check.expect_eq_const %5#0, dense<[7.0, 2.0]> : tensor<2xf32>
  return
}
