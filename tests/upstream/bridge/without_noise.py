"""without_noise.py TOOLCHAIN THEIRS OURS...: tools/bmodel_diff.py, for bmodels with a long binary_ir.

The compiler leaves three bytes of each operation in a binary_ir uninitialised. For a dynamic vit
that is more than bmodel_diff.py allows, so upstream's own runs are not the same model by it. OURS
are several compiles of the same input, and only the bytes in which they differ are left out.
"""

import sys
from pathlib import Path

from bmodel_diff import differences, read_fields, read_schema

toolchain, *bmodels = map(Path, sys.argv[1:])
tables = read_schema(next(toolchain.rglob("bmodel.fbs")))
theirs, *ours = (read_fields(bmodel, tables) for bmodel in bmodels)
for key in [key for key in theirs if key.endswith(".binary_ir")]:
    steady = [len(set(column)) == 1 for column in zip(*(fields[key] for fields in ours))]
    assert steady.count(False) <= len(steady) / 20, f"{key} is mostly noise"
    for fields in theirs, ours[0]:
        kept = (byte * keep for byte, keep in zip(fields[key], steady, strict=True))
        fields[key] = memoryview(bytes(kept))
sys.exit("\n".join(differences(ours[0], theirs)) or None)
