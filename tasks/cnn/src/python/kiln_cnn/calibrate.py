"""run_calibration.py, after each sample has been found usable. The script itself names none."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from kiln_samples.arrays import fill_batch, is_array
from kiln_samples.job import Settings, answer, each_sample

from . import run_tool
from .inputs import Inputs


def calibrate(settings: Settings) -> None:
    inputs = Inputs()

    def rewrite(paths: list[str]) -> str:
        """The sample's line in a list. Arrays get the shapes and types that the script expects."""
        values: list[Any] = inputs.read(paths)
        if not is_array(paths[0]):
            return ",".join(inputs.one_image_each(paths))
        if paths[0].endswith(".npy"):
            values, _ = fill_batch(values, inputs.ports)
        for path in paths:
            Path(path).unlink()
        path = str(Path(paths[0]).with_suffix(".npz"))
        np.savez(path, **{port.name: value for port, value in zip(inputs.ports, values, strict=True)})
        return path

    lines = list(each_sample(settings, rewrite))
    Path("list.txt").write_text("".join(f"{line}\n" for line in lines))
    # The script draws `input_num` samples from a folder, and takes the first of a list.
    source = "--data_list=list.txt" if settings["is_list"] else "--dataset=samples"
    run_tool("run_calibration.py", [*sys.argv[1:], source])


if __name__ == "__main__":
    answer(calibrate)
