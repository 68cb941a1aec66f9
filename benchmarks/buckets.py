"""Bucket to bucket on one MinIO server, through a proxy that delays every request."""

import os
from collections.abc import Iterator

from benchmarks import servers
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import Command, Measure, measure, run, summary

DELAY_SECONDS = 0.03
LEAST_RATE = 1.0

# No server-side copy, no checksums of its own, and at least as many requests in flight as we have.
RCLONE_FLAGS = (
    *(
        "--disable",
        "Copy",
        "--s3-no-check-bucket",
        "--s3-no-head",
        "--ignore-checksum",
        "--s3-disable-checksum",
    ),
    *("--s3-use-unsigned-payload", "true", "--transfers", "32", "--s3-chunk-size", "8M"),
    *("--s3-upload-concurrency", "32", "--multi-thread-streams", "32"),
)


def race(commands: list[Command], proxy: servers.Proxy, bench: Bench) -> list[Measure]:
    """The commands take turns, and the first turn is a warm-up."""
    runs: list[list[Measure]] = [[] for _ in commands]
    for _ in range(bench.repeats + 1):
        for command, measures in zip(commands, runs, strict=True):
            proxy.delay = 0
            run(servers.rclone("delete", "--checkers", 32, "s3:target"))
            proxy.delay = DELAY_SECONDS
            measures.append(measure(command, bench.output))
    assert not any("x-amz-copy-source" in request.headers for request in proxy.requests)
    return [summary(measures[1:]) for measures in runs]


def bucket_to_bucket(bench: Bench) -> Iterator[Row]:
    model = bench.inputs.hf("0.6B")
    with servers.own_s3(bench.inputs.folder) as url, servers.Proxy(url) as proxy:
        os.environ.update(servers.s3_environment(proxy.url))
        run(servers.rclone("mkdir", "s3:target"))
        run(servers.rclone("copy", model, "s3:source/hf"))
        for compress in ("planes", "none"):
            run(bench.ours("convert", model, f"s3://source/{compress}", "--compress", compress))
            jobs = (("hf", "to MaxText", ("--compress", compress)), (compress, "to Hugging Face", ()))
            for source, job, flags in jobs:
                convert = bench.ours("convert", f"s3://source/{source}", "s3://target/out", *flags)
                # Rates count the model's own bytes, so rclone copies a form that is not compressed.
                raw = "hf" if source == "planes" else source
                copy = servers.rclone("copy", f"s3:source/{raw}", "s3:target/out", *RCLONE_FLAGS)
                ours, peer = race([convert, copy], proxy, bench)
                label = f"0.6B {job}, compress {compress}, S3 to S3, 30 ms"
                yield Row(label, ours, "rclone", peer, 1 / LEAST_RATE, memory_bound("0.6B"))


GROUPS: Groups = {"buckets": bucket_to_bucket}
