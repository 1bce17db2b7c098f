"""What transformers says of a model, for the calibration benchmark. Each answer is one line of JSON.

forward MODEL TEXT SAMPLE    the seconds of one float32 forward pass over the windows that mlkiln
                             calibrates on; writes those windows to SAMPLE, for llama-imatrix
kl MODEL GGUF TEXT...        the KL of a GGUF file from MODEL on each text, as `mlkiln eval` defines it
"""

import importlib.metadata
import json
import sys
import time
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 256
CALIBRATION_WINDOWS = 64
GENERAL_WINDOWS = 9
GENERAL_TEXT = Path(__file__).parents[2] / "tasks/llm/src/native/calibration/general.txt"
MEASURED_TOKENS = 2048
BATCH = 4


def forward(model: str, text: str, sample: str) -> float:
    tokenizer = AutoTokenizer.from_pretrained(model)

    def windows_of(file: Path, most: int) -> list[torch.Tensor]:
        ids = torch.tensor(tokenizer(file.read_text())["input_ids"])
        count = min(most, len(ids) // WINDOW)
        starts = [index * (len(ids) - WINDOW) // max(count - 1, 1) for index in range(count)]
        return [ids[start : start + WINDOW] for start in starts]

    general = windows_of(GENERAL_TEXT, GENERAL_WINDOWS)
    windows = torch.stack(windows_of(Path(text), CALIBRATION_WINDOWS - len(general)) + general)
    Path(sample).write_text(tokenizer.decode(windows.flatten()))
    net = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    net(windows[:1], use_cache=False)
    started = time.perf_counter()
    for batch in windows.split(BATCH):
        net(batch, use_cache=False)
    return time.perf_counter() - started


def kl(model: str, quantized: str, *texts: str) -> list[float]:
    # transformers asks the package for a version, which it does not state.
    gguf.__version__ = importlib.metadata.version("gguf")
    tokenizer = AutoTokenizer.from_pretrained(model)
    file = Path(quantized)
    nets = [
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32),
    ]
    means = []
    for text in texts:
        ids = torch.tensor(tokenizer(Path(text).read_text())["input_ids"][:MEASURED_TOKENS])
        positions = []
        for window in ids.split(WINDOW):
            reference, ours = (net(window[None]).logits[0, :-1].log_softmax(-1) for net in nets)
            positions.append((reference.exp() * (reference - ours)).sum(-1))
        means.append(torch.cat(positions).mean().item())
    return means


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    print(json.dumps({"forward": forward, "kl": kl}[sys.argv[1]](*sys.argv[2:])))
