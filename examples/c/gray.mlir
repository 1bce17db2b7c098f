// A 4x4 colour image to grey, as a 1x1 convolution with the luma weights of BT.601.
func.func @main(%image: tensor<1x3x4x4xf32>) -> tensor<1x1x4x4xf32> {
  %luma = stablehlo.constant dense<[[[[0.299]], [[0.587]], [[0.114]]]]> : tensor<1x3x1x1xf32>
  %gray = stablehlo.convolution(%image, %luma)
      dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1],
      window = {stride = [1, 1], pad = [[0, 0], [0, 0]], rhs_dilate = [1, 1]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x3x4x4xf32>, tensor<1x3x1x1xf32>) -> tensor<1x1x4x4xf32>
  return %gray : tensor<1x1x4x4xf32>
}
