"""verify and generate, beside transformers on the processor."""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import Command, Measure, measure, remove, run

TOKENS = 32
PROMPT = "504,3108,1315,418,12000,351,216,36"


def transformers(*args: object) -> Command:
    return [sys.executable, "-m", "benchmarks.decoding", *args]


def verify(model: str, dtypes: tuple[str, ...], bench: Bench) -> Iterator[Row]:
    """The reference is the peer's own output, in the first of `dtypes`."""
    source = bench.inputs.hf(model)
    reference = bench.inputs.cached(
        f"{model}-{dtypes[0]}-logits", lambda path: run(transformers("forward", source, dtypes[0], path))
    )
    forms = {"Hugging Face": source, "scanned": bench.inputs.converted(model)}
    ours = [
        bench.ours("verify", form, "--logits", reference, "--memory", "256MiB") for form in forms.values()
    ]
    measures = bench.race(*ours, *(transformers("forward", source, dtype, bench.output) for dtype in dtypes))
    peer, dtype = min(zip(measures[len(ours) :], dtypes, strict=True), key=lambda pair: pair[0].seconds)
    for form, own in zip(forms, measures, strict=False):
        job = f"verify {model}, {form}, 256 MiB"
        yield Row(job, own, f"transformers {dtype}", peer, 1 / 3, memory_bound(model, 256))
    remove(forms["scanned"])


def generate(model: str, bench: Bench) -> Iterator[Row]:
    """The seconds are those of one token."""
    source = (
        Path(run(["scripts/download-model.sh"]).strip()) if model == "SmolLM2" else bench.inputs.hf(model)
    )
    converted = bench.inputs.folder / f"{model}-decoded"
    size = json.loads(run(bench.ours("convert", source, converted, "--overwrite", "--json")))["bytes"]
    command = bench.ours("generate", converted, "--ids", PROMPT, "--max-tokens", TOKENS, "--json")
    contenders: dict[str, Callable[[], float]] = {
        "ours": lambda: json.loads(run(command))["tokens_per_second"]
    }
    for dtype in ("float32", "bfloat16"):
        contenders[dtype] = partial(
            lambda peer: float(run(peer)), transformers("decode", source, dtype, TOKENS)
        )
    turns = [{name: rate() for name, rate in contenders.items()} for _ in range(bench.repeats)]
    rates = {name: statistics.median(turn[name] for turn in turns) for name in contenders}
    ours = Measure(1 / rates.pop("ours"), measure(command, bench.output).peak_mib)
    dtype = max(rates, key=rates.__getitem__)
    peer = Measure(1 / rates[dtype], 0)
    yield Row(f"generate {model}, a token", ours, f"transformers {dtype}", peer, 0.5)
    reading = Measure(size / float(run(transformers("bandwidth"))), 0)
    yield Row(f"generate {model}, a token", ours, "reading its memory", reading)
    remove(converted)


GROUPS: Groups = {
    "verify-0.6B": partial(verify, "0.6B", ("float32", "bfloat16")),
    "verify-4B": partial(verify, "4B", ("bfloat16",)),
    "generate-SmolLM2": partial(generate, "SmolLM2"),
    "generate-0.6B": partial(generate, "0.6B"),
}
