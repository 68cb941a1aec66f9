"""The rows for `convert --scheme`."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import Command, remove

# Each scheme, with the most that it may take of a copy's time.
SCHEMES = {"FP8_BLOCK": 0.7, "FP8_DYNAMIC": 0.7, "W4A16": 1, "NVFP4A16": 1, "MXFP4A16": 1}


def llm_compressor(hf: Path, output: Path, scheme: str) -> Command:
    script = (
        "import sys, llmcompressor\n"
        "llmcompressor.model_free_ptq(*sys.argv[1:], ignore=['lm_head', 'model.embed_tokens'], device='cpu')"
    )
    return peers.synced(output, *peers.OFFLINE, sys.executable, "-c", script, hf, output, scheme)


def every_scheme(bench: Bench) -> Iterator[Row]:
    maxtext = bench.inputs.converted("4B")
    ours = [bench.convert(maxtext, "--scheme", scheme, "--memory", "128MiB") for scheme in SCHEMES]
    copy, *measures = bench.race(peers.copy(maxtext, bench.output), *ours)
    for (scheme, most), measure in zip(SCHEMES.items(), measures, strict=True):
        job = f"4B from MaxText to {scheme}, 128 MiB"
        yield Row(job, measure, "cp + sync", copy, most, memory_bound("4B", 128))
    remove(maxtext)


def block_fp8(bench: Bench) -> Iterator[Row]:
    hf, maxtext = bench.inputs.hf("0.6B"), bench.inputs.converted("0.6B")
    flags, bound = ("--scheme", "FP8_BLOCK", "--memory", "64MiB"), memory_bound("0.6B", 64)
    yield bench.versus_copy("0.6B from MaxText to FP8_BLOCK, 64 MiB", maxtext, flags, 1, bound)
    remove(maxtext)
    job, peer = "0.6B from Hugging Face to FP8_BLOCK, 64 MiB", llm_compressor(hf, bench.output, "FP8_BLOCK")
    yield bench.versus(job, bench.convert(hf, *flags), "llm-compressor", peer, 1 / 15, bound)


GROUPS: Groups = {"0.6B-scheme": block_fp8, "4B-schemes": every_scheme}
