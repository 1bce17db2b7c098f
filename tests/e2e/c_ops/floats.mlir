// NaNs, zeros, rounding and conversions. Bits show what a comparison cannot.
func.func @main() {
  %a = stablehlo.constant dense<[0.0, -0.0, 0x7FC00000, 1.0, 0x7F800000]> : tensor<5xf32>
  %b = stablehlo.constant dense<[-0.0, 0.0, 1.0, 0x7FC00000, 2.0]> : tensor<5xf32>
  %one = stablehlo.constant dense<1.0> : tensor<5xf32>
  %0 = stablehlo.maximum %a, %b : tensor<5xf32>
  %1 = stablehlo.divide %one, %0 : tensor<5xf32>
  check.expect_eq_const %1, dense<[0x7F800000, 0x7F800000, 0x7FC00000, 0x7FC00000, 0.0]> : tensor<5xf32>
  %2 = stablehlo.minimum %a, %b : tensor<5xf32>
  %3 = stablehlo.divide %one, %2 : tensor<5xf32>
  check.expect_eq_const %3, dense<[0xFF800000, 0xFF800000, 0x7FC00000, 0x7FC00000, 0.5]> : tensor<5xf32>
  %4 = stablehlo.compare GE, %a, %b, FLOAT : (tensor<5xf32>, tensor<5xf32>) -> tensor<5xi1>
  check.expect_eq_const %4, dense<[true, true, false, false, true]> : tensor<5xi1>
  %5 = stablehlo.compare GE, %a, %b, TOTALORDER : (tensor<5xf32>, tensor<5xf32>) -> tensor<5xi1>
  check.expect_eq_const %5, dense<[true, false, true, false, true]> : tensor<5xi1>
  %6 = stablehlo.is_finite %a : (tensor<5xf32>) -> tensor<5xi1>
  %7 = stablehlo.select %6, %a, %b : tensor<5xi1>, tensor<5xf32>
  %8 = stablehlo.sign %7 : tensor<5xf32>
  %9 = stablehlo.bitcast_convert %8 : (tensor<5xf32>) -> tensor<5xui32>
  check.expect_eq_const %9, dense<[0, 0x80000000, 0x3F800000, 0x3F800000, 0x3F800000]> : tensor<5xui32>

  %x = stablehlo.constant dense<[-2.5, -0.5, 1.5, 300.7, 0x7FC00000]> : tensor<5xf32>
  %10 = stablehlo.round_nearest_even %x : tensor<5xf32>
  check.expect_eq_const %10, dense<[-2.0, 0.0, 2.0, 301.0, 0x7FC00000]> : tensor<5xf32>
  %11 = stablehlo.round_nearest_afz %x : tensor<5xf32>
  check.expect_eq_const %11, dense<[-3.0, -1.0, 2.0, 301.0, 0x7FC00000]> : tensor<5xf32>
  %12 = stablehlo.convert %x : (tensor<5xf32>) -> tensor<5xi8>
  check.expect_eq_const %12, dense<[-2, 0, 1, 127, 0]> : tensor<5xi8>
  %13 = stablehlo.convert %x : (tensor<5xf32>) -> tensor<5xui64>
  check.expect_eq_const %13, dense<[0, 0, 1, 300, 0]> : tensor<5xui64>
  %low = stablehlo.constant dense<-1.0> : tensor<f32>
  %14 = stablehlo.clamp %low, %x, %one : (tensor<f32>, tensor<5xf32>, tensor<5xf32>) -> tensor<5xf32>
  check.expect_eq_const %14, dense<[-1.0, -0.5, 1.0, 1.0, 0x7FC00000]> : tensor<5xf32>
  %15 = stablehlo.reduce_precision %x, format = e4m1 : tensor<5xf32>
  check.expect_eq_const %15, dense<[-2.0, -0.5, 1.5, 0x7F800000, 0x7FC00000]> : tensor<5xf32>
  %16 = chlo.next_after %a, %one : tensor<5xf32>, tensor<5xf32> -> tensor<5xf32>
  check.expect_eq_const %16, dense<[0x00000001, 0x00000001, 0x7FC00000, 1.0, 0x7F7FFFFF]> : tensor<5xf32>

  %word = stablehlo.constant dense<0x04030201> : tensor<i32>
  %17 = stablehlo.bitcast_convert %word : (tensor<i32>) -> tensor<4xui8>
  check.expect_eq_const %17, dense<"0x01020304"> : tensor<4xui8>
  %18 = stablehlo.bitcast_convert %17 : (tensor<4xui8>) -> tensor<i32>
  stablehlo.custom_call @check.expect_eq(%18, %word) : (tensor<i32>, tensor<i32>) -> ()
  return
}
