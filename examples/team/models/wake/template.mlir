// How likely it is that a frame of four band energies holds the wake word.
func.func @main(%bands: tensor<1x4xf32>) -> tensor<1xf32> {
  %weights = stablehlo.constant dense<[WEIGHTS]> : tensor<4xf32>
  %score = stablehlo.dot_general %bands, %weights, contracting_dims = [1] x [0]
      : (tensor<1x4xf32>, tensor<4xf32>) -> tensor<1xf32>
  %chance = stablehlo.logistic %score : tensor<1xf32>
  return %chance : tensor<1xf32>
}
