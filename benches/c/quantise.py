"""quantise FORMAT MODEL OUTPUT: writes MODEL in 8 bits, by onnxruntime's own quantiser.

FORMAT is `qdq` (signed, a scale for each channel), `qlinear` (QOperator, unsigned activations) or
`dynamic` (only the weights of matrix products, as language models are usually shipped).
"""

import sys
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

SAMPLES = 2


class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, model: str) -> None:
        (declared,) = onnx.load(model).graph.input
        shape = [axis.dim_value for axis in declared.type.tensor_type.shape.dim]
        arrays = np.random.default_rng(0).standard_normal([SAMPLES, *shape], np.float32)
        self.left = ({declared.name: array} for array in arrays)

    def get_next(self) -> Any:
        return next(self.left, None)


def main(form: str, model: str, output: str) -> None:
    if form == "dynamic":
        quantization.quantize_dynamic(model, output)
    elif form == "qdq":
        quantization.quantize_static(model, output, Samples(model), QuantFormat.QDQ, per_channel=True)
    else:
        quantization.quantize_static(
            model, output, Samples(model), QuantFormat.QOperator, activation_type=QuantType.QUInt8
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
