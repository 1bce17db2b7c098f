"""Writes a DS-CNN with seeded weights as float.onnx, and in 8 bits as qdq.onnx and qlinear.onnx."""

import math

import numpy as np
import onnx
import quantise

random = np.random.default_rng(0)
layers = [("strides=[2,2], pads=[4,1,5,1]", (64, 1, 10, 4))]
layers += [("group=64, pads=[1,1,1,1]", (64, 1, 3, 3)), ("group=1", (64, 64, 1, 1))] * 4
nodes = [
    f"c{n} = Conv<{keys}>(x{n}, w{n}, b{n})  x{n + 1} = Relu(c{n})" for n, (keys, _) in enumerate(layers)
]
nodes.append("mean = GlobalAveragePool(x9)  row = Flatten(mean)  y = Gemm<transB=1>(row, w9, b9)")
graph = f"g (float[1,1,49,10] x0) => (float[1,12] y) {{ {' '.join(nodes)} }}"
model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
for number, shape in enumerate([*(shape for _, shape in layers), (12, 64)]):
    weights = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
    for name, array in ((f"w{number}", weights), (f"b{number}", random.normal(0, 0.1, shape[0]))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
onnx.save(model, "float.onnx")
for form in ("qdq", "qlinear"):
    quantise.main(form, "float.onnx", f"{form}.onnx")
