// The functions that need a C library, against their closed forms and series.
func.func @main() {
  %x = stablehlo.constant dense<[0.25, 0.75]> : tensor<2xf32>
  %y = stablehlo.constant dense<[2.0, 3.0]> : tensor<2xf32>
  %0 = chlo.lgamma %x : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %0, dense<[1.288023, 0.203281]> : tensor<2xf32>
  %1 = chlo.digamma %y : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %1, dense<[0.422784, 0.922784]> : tensor<2xf32>
  %2 = chlo.bessel_i1e %y : tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %2, dense<[0.215269, 0.196827]> : tensor<2xf32>
  %3 = chlo.zeta %y, %y : tensor<2xf32>, tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %3, dense<[0.644934, 0.077057]> : tensor<2xf32>
  %4 = chlo.polygamma %y, %y : tensor<2xf32>, tensor<2xf32> -> tensor<2xf32>
  check.expect_almost_eq_const %4, dense<[-0.404114, 0.118939]> : tensor<2xf32>
  return
}
