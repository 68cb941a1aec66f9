"""The rows for conversions on one machine, and for reading metadata."""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.inputs import Inputs
from benchmarks.measure import Measure, remove, run


def both_ways(model: str, bench: Bench, where: str = "", most_for_export: float = 1.1) -> Iterator[Row]:
    bound = memory_bound(model)
    yield bench.versus_copy(f"{model} to MaxText{where}", bench.inputs.hf(model), (), 1.1, bound)
    maxtext = bench.inputs.converted(model)
    yield bench.versus_copy(f"{model} to Hugging Face{where}", maxtext, (), most_for_export, bound)
    remove(maxtext)


def on_tmpfs(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        in_memory = Bench(Inputs(bench.inputs.program, Path(folder)), bench.repeats)
        yield from both_ways("0.6B", in_memory, ", tmpfs", most_for_export=1)


def scan_for_nan(bench: Bench) -> Iterator[Row]:
    """The cost is near the noise, so this takes five times the runs. On tmpfs no disk hides it."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        in_memory = Bench(Inputs(bench.inputs.program, Path(folder)), 5 * bench.repeats)
        for where, each in (("", Bench(bench.inputs, in_memory.repeats)), (", tmpfs", in_memory)):
            maxtext = each.inputs.converted("0.6B")
            unscanned = "with --allow nan", each.convert(maxtext, "--allow", "nan")
            yield each.versus(
                f"0.6B to Hugging Face, scanned for NaN{where}", each.convert(maxtext), *unscanned, 1.03
            )
            remove(maxtext)


def against_maxtext(bench: Bench) -> Iterator[Row]:
    """On the way back both sides read a checkpoint in the form that MaxText writes."""
    hf, frames = bench.inputs.hf("0.6B"), bench.inputs.in_zstd_frames("0.6B")
    peer = peers.maxtext_converter("to_maxtext", hf, bench.output)
    yield bench.versus("0.6B to MaxText", bench.convert(hf), "to_maxtext", peer)
    peer = peers.maxtext_converter(
        "to_huggingface", hf, bench.output, f"load_parameters_path={frames}/0/items"
    )
    job = "0.6B in zstd frames to Hugging Face"
    yield bench.versus(job, bench.convert(frames), "to_huggingface", peer, None, memory_bound("0.6B"))


def from_stock_maxtext(model: str, bench: Bench) -> Iterator[Row]:
    """The peer is the slower of copying the checkpoint and only decoding it."""
    frames = bench.inputs.in_zstd_frames(model)
    ours, copy = bench.race(bench.convert(frames), peers.copy(frames, bench.output))
    seconds = run([sys.executable, "-m", "benchmarks.bare_zstd", frames / "0/items", bench.repeats])
    floors = {"cp + sync": copy, "bare zstd decoding": Measure(float(seconds), 0)}
    for name, floor in floors.items():
        most = 1.25 if floor.seconds == max(each.seconds for each in floors.values()) else None
        yield Row(f"{model} in zstd frames to Hugging Face", ours, name, floor, most, memory_bound(model))


def hard_case(bench: Bench) -> Iterator[Row]:
    frames = bench.inputs.in_zstd_frames("4B")
    tight, ample = (bench.convert(frames, "--memory", budget) for budget in ("128MiB", "8GiB"))
    job = "4B in zstd frames to Hugging Face, 128 MiB"
    yield bench.versus(job, tight, "the same in 8 GiB", ample, 2, memory_bound("4B", 128))


def in_little_memory(model: str, bench: Bench) -> Iterator[Row]:
    frames, maxtext = bench.inputs.in_zstd_frames(model), bench.inputs.converted(model)
    sources = {
        "to MaxText": bench.inputs.hf(model),
        "to Hugging Face": maxtext,
        "in zstd frames to Hugging Face": frames,
    }
    for job, source in sources.items():
        tight, ample = (bench.convert(source, "--memory", budget) for budget in ("64MiB", "8GiB"))
        yield bench.versus(
            f"{model} {job}, 64 MiB", tight, "the same in 8 GiB", ample, 1.5, memory_bound(model, 64)
        )
    remove(maxtext)
    remove(bench.output)


def mixture_of_experts(bench: Bench) -> Iterator[Row]:
    def timed(job: str, source: Path, *flags: str) -> Row:
        flags += ("--memory", "128MiB")
        return bench.versus_copy(f"MoE {job}, 128 MiB", source, flags, 1.25, memory_bound("MoE", 128))

    yield timed("to MaxText", bench.inputs.hf("MoE"))
    scanned, unscanned = bench.inputs.converted("MoE"), bench.inputs.folder / "MoE-unscanned"
    unscan = ("--to", "maxtext", "--layout", "unscanned")
    yield timed("scanned to unscanned", scanned, *unscan)
    yield timed("to Hugging Face", scanned)
    run(bench.ours("convert", scanned, unscanned, *unscan, "--overwrite"))
    remove(scanned)
    yield timed("unscanned to scanned", unscanned, "--to", "maxtext", "--layout", "scanned")
    remove(unscanned)


def dequantized(model: str, bench: Bench) -> Iterator[Row]:
    source = bench.inputs.hf(model)
    size = json.loads(run(bench.convert(source, "--dry-run", "--json")))["bytes"]
    peer = f"writing {size / 1e9:.1f} GB", peers.write(size, bench.output)
    yield bench.versus(f"{model} to MaxText", bench.convert(source), *peer, 1.25, memory_bound(model))


def many_tensors(bench: Bench) -> Iterator[Row]:
    for form in ("safetensors", "orbax"):
        large, small = (bench.inputs.converted(f"{count}-tensors", form) for count in (100_000, 10_000))
        peer = "a tenth", bench.ours("inspect", small)
        job = f"inspect 100,000 tensors, {form}"
        yield bench.versus(job, bench.ours("inspect", large), *peer, 11, memory_bound("100000-tensors", 0), 1)
        remove(large)
        remove(small)


def metadata_only(bench: Bench) -> Iterator[Row]:
    source = bench.inputs.hf("671B-sparse")
    check = bench.ours("check", source, "--against", source / "config.json")
    measures = bench.race(check, bench.convert(source, "--dry-run"))
    for job, ours in zip(("check --against", "convert --dry-run"), measures, strict=True):
        yield Row(f"671B, {job}", ours, most_mib=300, most_seconds=2)


def tenfold(large: str, small: str, label: str, bench: Bench) -> Iterator[Row]:
    bound = memory_bound(large, 64)
    forms = {
        "MaxText": [bench.inputs.hf(model) for model in (large, small)],
        "Hugging Face": [bench.inputs.converted(model) for model in (large, small)],
    }
    for target, sources in forms.items():
        ours, tenth = (bench.convert(source, "--memory", "64MiB") for source in sources)
        yield bench.versus(f"{label} to {target}, 64 MiB", ours, "a tenth", tenth, 11, bound)
    for converted in forms["Hugging Face"]:
        remove(converted)


GROUPS: Groups = {
    "0.6B": partial(both_ways, "0.6B"),
    "0.6B-tmpfs": on_tmpfs,
    "0.6B-nan": scan_for_nan,
    "0.6B-maxtext": against_maxtext,
    "0.6B-stock": partial(from_stock_maxtext, "0.6B"),
    "0.6B-memory": partial(in_little_memory, "0.6B"),
    "4B": partial(both_ways, "4B"),
    "4B-hard": hard_case,
    "4B-stock": partial(from_stock_maxtext, "4B"),
    "4B-memory": partial(in_little_memory, "4B"),
    "moe": mixture_of_experts,
    "fp8": partial(dequantized, "FP8"),
    "mxfp4": partial(dequantized, "MXFP4"),
    "inspect": many_tensors,
    "671B": metadata_only,
    "10x-bytes": partial(tenfold, "3.7GB", "0.37GB", "3.7 GB"),
    "10x-tensors": partial(tenfold, "100-layer-MoE", "10-layer-MoE", "100,000 tensors of a MoE"),
}
