"""The rows that docs/performance.md leads with, under the titles that they have there."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.bench import Row
from benchmarks.measure import Measure


class Headline(NamedTuple):
    title: str
    group: str
    job: str
    peer: str
    peer_title: str = ""


COPY, CONVERTER = "cp + sync", "MaxText's converter"
HEADLINES = (
    Headline("Hugging Face to MaxText, 0.6B", "0.6B-maxtext", "0.6B to MaxText", "to_maxtext", CONVERTER),
    Headline("Hugging Face to MaxText, 4B", "4B", "4B to MaxText", COPY),
    Headline(
        "Stock MaxText to Hugging Face, 0.6B",
        "0.6B-maxtext",
        "0.6B in zstd frames to Hugging Face",
        "to_huggingface",
        CONVERTER,
    ),
    Headline("MaxText to Hugging Face, 4B", "4B", "4B to Hugging Face", COPY),
    Headline(
        "Hugging Face to FP8, 0.6B",
        "0.6B-scheme",
        "0.6B from Hugging Face to FP8_BLOCK, 64 MiB",
        "llm-compressor",
    ),
    Headline("MaxText to FP8, 4B", "4B-schemes", "4B from MaxText to FP8_BLOCK, 128 MiB", COPY),
    Headline("MaxText to W4A16, 4B", "4B-schemes", "4B from MaxText to W4A16, 128 MiB", COPY),
    Headline(
        "Average two steps, 0.6B", "average-mergekit", "0.6B, the mean of 2 steps to Hugging Face", "mergekit"
    ),
    Headline("Merge a LoRA adapter, 1.7B", "1.7B-peft", "1.7B, merge rank 16", "PEFT"),
    Headline("Save until durable, 1.2 GB", "1.2GB-on-1", "1.2GB on 1, save", "Orbax"),
    Headline("Training pause for a save, 1.2 GB", "1.2GB-on-1", "1.2GB on 1, save and next step", "Orbax"),
    Headline("Restore, 1.2 GB", "1.2GB-on-1", "1.2GB on 1, restore", "Orbax"),
    Headline(
        "Save in a MaxText run, 1 GB",
        "maxtext-run",
        "MaxText run of 1.02 GB, save until durable",
        "stock MaxText",
    ),
    Headline("Resume a MaxText run, 1 GB", "maxtext-run", "MaxText run of 1.02 GB, resume", "stock MaxText"),
    Headline(
        "Verify 64 tokens, 4B", "verify-4B", "verify 4B, Hugging Face, 256 MiB", "transformers bfloat16"
    ),
)
GROUP_NAMES = list(dict.fromkeys(headline.group for headline in HEADLINES))


def with_spread(measure: Measure) -> str:
    median, *ends = (f"{seconds:#.3g}".rstrip(".") for seconds in (measure.seconds, *measure.spread))
    return f"{median} ({' to '.join(ends)})" if ends else median


def table(rows: Iterable[Row]) -> Iterator[str]:
    """Yields the Markdown lines for those of `rows` that are headlines."""
    found = {(row.job, row.peer_name): row for row in rows}
    yield "| job | seconds | MiB | compared with | its seconds | its MiB | speed-up |"
    yield "|---|---|---|---|---|---|---|"
    for headline in HEADLINES:
        row = found.get((headline.job, headline.peer))
        if row is None or row.peer is None:
            continue
        ours, peer = (f"{with_spread(each)} | {each.peak_mib:.0f}" for each in (row.ours, row.peer))
        speed_up = row.peer.seconds / row.ours.seconds
        shown = f"{speed_up:.{1 if speed_up < 10 else 0}f}x"
        yield f"| {headline.title} | {ours} | {headline.peer_title or headline.peer} | {peer} | {shown} |"
