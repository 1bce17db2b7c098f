// Integer and boolean arithmetic, where C's own operators would overflow or trap.
func.func @main() {
  %a = stablehlo.constant dense<[7, -7, -2147483648, 2147483647, 5]> : tensor<5xi32>
  %b = arith.constant dense<[2, 2, -1, 1, 0]> : tensor<5xi32>
  %0 = stablehlo.add %a, %b : tensor<5xi32>
  check.expect_eq_const %0, dense<[9, -5, 2147483647, -2147483648, 5]> : tensor<5xi32>
  %1 = stablehlo.subtract %b, %a : tensor<5xi32>
  check.expect_eq_const %1, dense<[-5, 9, 2147483647, -2147483646, -5]> : tensor<5xi32>
  %2 = stablehlo.multiply %a, %b : tensor<5xi32>
  check.expect_eq_const %2, dense<[14, -14, -2147483648, 2147483647, 0]> : tensor<5xi32>
  %3 = stablehlo.divide %a, %b : tensor<5xi32>
  check.expect_eq_const %3, dense<[3, -3, -2147483648, 2147483647, -1]> : tensor<5xi32>
  %4 = stablehlo.remainder %a, %b : tensor<5xi32>
  check.expect_eq_const %4, dense<[1, -1, 0, 0, 5]> : tensor<5xi32>
  %5 = stablehlo.power %a, %b : tensor<5xi32>
  check.expect_eq_const %5, dense<[49, 49, 0, 2147483647, 1]> : tensor<5xi32>
  %6 = stablehlo.abs %a : tensor<5xi32>
  %7 = stablehlo.negate %6 : tensor<5xi32>
  check.expect_eq_const %7, dense<[-7, -7, -2147483648, -2147483647, -5]> : tensor<5xi32>
  %8 = stablehlo.sign %b : tensor<5xi32>
  check.expect_eq_const %8, dense<[1, 1, -1, 1, 0]> : tensor<5xi32>

  %c = chlo.constant dense<[-128, -3, 3, -1, 1]> : tensor<5xi8>
  %by = stablehlo.constant dense<[1, 8, -1, 0, 7]> : tensor<5xi8>
  %9 = stablehlo.shift_left %c, %by : tensor<5xi8>
  check.expect_eq_const %9, dense<[0, 0, 0, -1, -128]> : tensor<5xi8>
  %10 = stablehlo.shift_right_logical %c, %by : tensor<5xi8>
  check.expect_eq_const %10, dense<[64, 0, 0, -1, 0]> : tensor<5xi8>
  %11 = stablehlo.shift_right_arithmetic %c, %by : tensor<5xi8>
  check.expect_eq_const %11, dense<[-64, -1, 0, -1, 0]> : tensor<5xi8>
  %12 = stablehlo.popcnt %c : tensor<5xi8>
  check.expect_eq_const %12, dense<[1, 7, 2, 8, 1]> : tensor<5xi8>
  %13 = stablehlo.count_leading_zeros %by : tensor<5xi8>
  check.expect_eq_const %13, dense<[7, 4, 0, 8, 5]> : tensor<5xi8>
  %14 = stablehlo.and %c, %by : tensor<5xi8>
  %15 = stablehlo.or %c, %by : tensor<5xi8>
  %16 = stablehlo.xor %14, %15 : tensor<5xi8>
  %17 = stablehlo.not %16 : tensor<5xi8>
  check.expect_eq_const %17, dense<[126, 10, 3, 0, -7]> : tensor<5xi8>

  %wide = stablehlo.constant dense<[18446744073709551615, 10]> : tensor<2xui64>
  %ten = stablehlo.constant dense<[10, 0]> : tensor<2xui64>
  %18 = stablehlo.divide %wide, %ten : tensor<2xui64>
  check.expect_eq_const %18, dense<[1844674407370955161, 18446744073709551615]> : tensor<2xui64>
  %short = stablehlo.constant dense<[65535, 256]> : tensor<2xui16>
  %19 = chlo.square %short : tensor<2xui16> -> tensor<2xui16>
  check.expect_eq_const %19, dense<[1, 0]> : tensor<2xui16>
  %flags = stablehlo.constant dense<[true, false]> : tensor<2xi1>
  %20 = stablehlo.add %flags, %flags : tensor<2xi1>
  check.expect_eq %20, %flags : tensor<2xi1>
  return
}
