"""Writes conv.onnx. It needs the packages onnx and numpy."""

import numpy as np
import onnx
import onnx.parser

model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    conv (float[batch, 3, 5, 5] image) => (float[batch, 2, 3, 3] features) {
        features = Conv <kernel_shape = [3, 3]> (image, weights)
    }
""")
weights = np.random.default_rng(0).standard_normal((2, 3, 3, 3), np.float32)
model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
onnx.save(model, "conv.onnx")
