// Sixteen colour pixels to grey, with the luma weights of BT.601.
func.func @main(%pixels: tensor<16x3xf32>) -> tensor<16xf32> {
  %luma = stablehlo.constant dense<[0.299, 0.587, 0.114]> : tensor<3xf32>
  %gray = stablehlo.dot_general %pixels, %luma, contracting_dims = [1] x [0]
      : (tensor<16x3xf32>, tensor<3xf32>) -> tensor<16xf32>
  return %gray : tensor<16xf32>
}
