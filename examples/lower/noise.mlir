func.func @noise(%like: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {
  %none = torch.constant.none
  %low = torch.constant.float 0.0
  %high = torch.constant.float 1.0
  %noise = torch.aten.uniform %like, %low, %high, %none
      : !torch.vtensor<[4],f32>, !torch.float, !torch.float, !torch.none -> !torch.vtensor<[4],f32>
  return %noise : !torch.vtensor<[4],f32>
}
