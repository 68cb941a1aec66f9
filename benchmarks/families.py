"""The rows for the families with towers, prediction layers and several residual streams."""

from collections.abc import Iterator
from functools import partial

from benchmarks import peers
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import remove, run


def there_and_back(model: str, label: str, flags: tuple[str, ...], bench: Bench) -> Iterator[Row]:
    """The way back is timed beside a copy of the original, which has as many bytes as the export."""
    source, maxtext = bench.inputs.hf(model), bench.inputs.folder / f"{model}-maxtext"
    budget, targets = ("--memory", "64MiB"), (1.1, memory_bound(model, 64))
    yield bench.versus_copy(f"{label} to MaxText, 64 MiB", source, (*flags, *budget), *targets)
    run(bench.ours("convert", source, maxtext, *flags, "--overwrite"))
    copy = "cp + sync", peers.copy(source, bench.output)
    yield bench.versus(f"{label} back, 64 MiB", bench.convert(maxtext, *budget), *copy, *targets)
    remove(maxtext)


def largest(bench: Bench) -> Iterator[Row]:
    (ours,) = bench.race(bench.convert(bench.inputs.hf("1.6T-sparse"), "--dry-run"))
    yield Row("DeepSeek V4 1.6T, convert --dry-run", ours, most_mib=512, most_seconds=5)


GROUPS: Groups = {
    "qwen3.5": partial(there_and_back, "Qwen3.5", "Qwen3.5 with its tower", ("--multimodal",)),
    "qwen3.5-text": partial(there_and_back, "Qwen3.5", "Qwen3.5, tower from the original,", ()),
    "deepseek4": partial(there_and_back, "DeepSeek-V4", "DeepSeek V4", ()),
    "1.6T": largest,
}
