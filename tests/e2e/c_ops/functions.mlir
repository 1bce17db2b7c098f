// The functions that every profile has, against Python's math module.
func.func @main() {
  %x = stablehlo.constant dense<[0.25, 0.75]> : tensor<2xf32>
  %y = stablehlo.constant dense<[2.0, 3.0]> : tensor<2xf32>
  %0 = stablehlo.cbrt %x : tensor<2xf32>
  check.expect_almost_eq_const %0, dense<[0.629961, 0.908560]> : tensor<2xf32>
  %1 = stablehlo.ceil %x : tensor<2xf32>
  check.expect_almost_eq_const %1, dense<[1.000000, 1.000000]> : tensor<2xf32>
  %2 = stablehlo.floor %x : tensor<2xf32>
  check.expect_almost_eq_const %2, dense<[0.000000, 0.000000]> : tensor<2xf32>
  %3 = stablehlo.sine %x : tensor<2xf32>
  check.expect_almost_eq_const %3, dense<[0.247404, 0.681639]> : tensor<2xf32>
  %4 = stablehlo.cosine %x : tensor<2xf32>
  check.expect_almost_eq_const %4, dense<[0.968912, 0.731689]> : tensor<2xf32>
  %5 = stablehlo.tan %x : tensor<2xf32>
  check.expect_almost_eq_const %5, dense<[0.255342, 0.931596]> : tensor<2xf32>
  %6 = stablehlo.tanh %x : tensor<2xf32>
  check.expect_almost_eq_const %6, dense<[0.244919, 0.635149]> : tensor<2xf32>
  %7 = stablehlo.exponential %x : tensor<2xf32>
  check.expect_almost_eq_const %7, dense<[1.284025, 2.117000]> : tensor<2xf32>
  %8 = stablehlo.exponential_minus_one %x : tensor<2xf32>
  check.expect_almost_eq_const %8, dense<[0.284025, 1.117000]> : tensor<2xf32>
  %9 = stablehlo.log %x : tensor<2xf32>
  check.expect_almost_eq_const %9, dense<[-1.386294, -0.287682]> : tensor<2xf32>
  %10 = stablehlo.log_plus_one %x : tensor<2xf32>
  check.expect_almost_eq_const %10, dense<[0.223144, 0.559616]> : tensor<2xf32>
  %11 = stablehlo.logistic %x : tensor<2xf32>
  check.expect_almost_eq_const %11, dense<[0.562177, 0.679179]> : tensor<2xf32>
  %12 = stablehlo.sqrt %x : tensor<2xf32>
  check.expect_almost_eq_const %12, dense<[0.500000, 0.866025]> : tensor<2xf32>
  %13 = stablehlo.rsqrt %x : tensor<2xf32>
  check.expect_almost_eq_const %13, dense<[2.000000, 1.154701]> : tensor<2xf32>
  %14 = chlo.acos %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %14, dense<[1.318116, 0.722734]> : tensor<2xf32>
  %15 = chlo.asin %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %15, dense<[0.252680, 0.848062]> : tensor<2xf32>
  %16 = chlo.asinh %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %16, dense<[0.247466, 0.693147]> : tensor<2xf32>
  %17 = chlo.atan %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %17, dense<[0.244979, 0.643501]> : tensor<2xf32>
  %18 = chlo.atanh %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %18, dense<[0.255413, 0.972955]> : tensor<2xf32>
  %19 = chlo.cosh %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %19, dense<[1.031413, 1.294683]> : tensor<2xf32>
  %20 = chlo.sinh %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %20, dense<[0.252612, 0.822317]> : tensor<2xf32>
  %21 = chlo.tan %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %21, dense<[0.255342, 0.931596]> : tensor<2xf32>
  %22 = chlo.erf %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %22, dense<[0.276326, 0.711156]> : tensor<2xf32>
  %23 = chlo.erfc %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %23, dense<[0.723674, 0.288844]> : tensor<2xf32>
  %24 = chlo.erf_inv %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %24, dense<[0.225312, 0.813420]> : tensor<2xf32>
  %25 = chlo.acosh %y : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %25, dense<[1.316958, 1.762747]> : tensor<2xf32>
  %26 = stablehlo.atan2 %y, %x : tensor<2xf32>
  check.expect_almost_eq_const %26, dense<[1.446441, 1.325818]> : tensor<2xf32>
  %27 = stablehlo.power %y, %x : tensor<2xf32>
  check.expect_almost_eq_const %27, dense<[1.189207, 2.279507]> : tensor<2xf32>
  %28 = stablehlo.custom_call @mhlo.erf(%x) : (tensor<2xf32>) -> tensor<2xf32>
  check.expect_almost_eq_const %28, dense<[0.276326, 0.711156]> : tensor<2xf32>
  %29 = stablehlo.custom_call @mhlo.tan(%x) : (tensor<2xf32>) -> tensor<2xf32>
  check.expect_almost_eq_const %29, dense<[0.255342, 0.931596]> : tensor<2xf32>
  stablehlo.custom_call @check.expect_close(%5, %21) : (tensor<2xf32>, tensor<2xf32>) -> ()
  return
}
