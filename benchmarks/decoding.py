"""transformers' side of the rows for verify and generate. Each job is one process.

forward MODEL DTYPE FILE   runs 64 tokens, and writes them with their logits
decode MODEL DTYPE COUNT   prints the tokens a second after the first
bandwidth                  prints the bytes a second at which all threads read memory
"""

import sys
import time
from typing import Any

import torch

PROMPT = [504, 3108, 1315, 418, 12000, 351, 216, 36]


def load(folder: str, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))


def forward(folder: str, dtype: str, file: str) -> None:
    import safetensors.torch

    ids = torch.arange(1, 65)[None] * 701
    logits = load(folder, dtype)(ids, use_cache=False).logits
    safetensors.torch.save_file(dict(input_ids=ids, logits=logits), file)


class Clock:
    """A streamer, which transformers hands the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        print((len(self.times) - 2) / (self.times[-1] - self.times[1]))


def decode(folder: str, dtype: str, count: str) -> None:
    lengths = dict(min_new_tokens=int(count), max_new_tokens=int(count))
    load(folder, dtype).generate(torch.tensor([PROMPT]), do_sample=False, streamer=Clock(), **lengths)


def bandwidth() -> None:
    values = torch.ones(2**28)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        values.sum()
        seconds.append(time.perf_counter() - start)
    print(values.nbytes / min(seconds))


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](*sys.argv[2:])
