// 16-bit floats round after each operation, and only once from an f64.
func.func @main() {
  %a = stablehlo.constant dense<[2048.0, 65504.0, 0x0001]> : tensor<3xf16>
  %b = stablehlo.constant dense<[1.0, 16.0, 0x0001]> : tensor<3xf16>
  %0 = stablehlo.add %a, %b : tensor<3xf16>
  %1 = stablehlo.add %0, %b : tensor<3xf16>
  check.expect_eq_const %1, dense<[2048.0, 0x7C00, 0x0003]> : tensor<3xf16>
  %2 = stablehlo.reduce_precision %a, format = e5m10 : tensor<3xf16>
  check.expect_eq %2, %a : tensor<3xf16>

  %c = stablehlo.constant dense<[1.00390625, 1.0039062500001, 1.01171875]> : tensor<3xf64>
  %3 = stablehlo.convert %c : (tensor<3xf64>) -> tensor<3xbf16>
  %4 = stablehlo.convert %3 : (tensor<3xbf16>) -> tensor<3xf64>
  check.expect_eq_const %4, dense<[1.0, 1.0078125, 1.015625]> : tensor<3xf64>
  %5 = stablehlo.sqrt %c : tensor<3xf64>
  %6 = stablehlo.multiply %5, %5 : tensor<3xf64>
  check.expect_close %6, %c, max_ulp_difference = 2 : tensor<3xf64>, tensor<3xf64>
  return
}
