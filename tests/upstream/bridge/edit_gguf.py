"""edit_gguf.py FILE CHANGE: writes FILE.CHANGE.gguf, a tiny llama without a rope base.

`linear` and `rope_freqs` slow every frequency fourfold. `mixed` quantises each layer to two types,
and `unpacked` holds the values of `mixed` in floats.
"""

import sys

import gguf
import numpy as np

LEFT_OUT = ("general.architecture", "llama.rope.freq_base")
Type = gguf.GGMLQuantizationType


def edit(path: str, change: str) -> None:
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(f"{path}.{change}.gguf", "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in LEFT_OUT:
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        kind = Type.Q8_0 if "attn_v" in tensor.name else Type.Q4_0
        if change not in ("mixed", "unpacked") or tensor.data.ndim == 1:
            writer.add_tensor(tensor.name, tensor.data)
        elif change == "mixed":
            writer.add_tensor(tensor.name, gguf.quantize(tensor.data, kind), raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, gguf.dequantize(gguf.quantize(tensor.data, kind), kind))
    if change == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(4.0)
    if change == "rope_freqs":
        writer.add_tensor("rope_freqs.weight", np.full(32, 4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    edit(sys.argv[1], sys.argv[2])
