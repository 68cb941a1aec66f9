"""Saves and restores 1.2 GB of bfloat16 on MinIO, through a proxy that is as slow as a distant store."""

import json
import os
from collections.abc import Iterator

from benchmarks import servers
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import Measure, run, summary

LEAST_SPEED = 1.35
OBJECTS_PER_GIB, REQUESTS_PER_GIB = 4, 40


def job(bench: Bench, proxy: servers.Proxy, *words: object) -> tuple[Measure, int, int]:
    """Runs benchmarks.slow_store_job. Returns its measure, the bytes of its tree, and its requests."""
    proxy.requests.clear()
    printed = run([*bench.python, "-m", "benchmarks.slow_store_job", *words])
    seconds, mib, size = json.loads(printed.splitlines()[-1])
    return Measure(seconds, mib), size, len(proxy.requests)


def objects_in(folder: str) -> int:
    return len(run(servers.rclone("lsf", "--recursive", "--files-only", folder)).splitlines())


def slow_store(bench: Bench) -> Iterator[Row]:
    bench.inputs.folder.mkdir(parents=True, exist_ok=True)
    with servers.own_s3(bench.inputs.folder) as url, servers.Proxy(url, link=servers.SLOW_LINK) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url  # rclone still goes to the server itself
        runs: dict[tuple[str, str], list[Measure]] = {}
        requests, objects = {}, {}
        # One leaf shows what a checkpoint costs whatever its size.
        laps = [("tensorferry", "leaf")] + [("tensorferry", "1.2GB"), ("Orbax", "1.2GB")] * bench.repeats
        for contender, tree in laps:
            run(servers.rclone("mkdir", "s3:slow"))
            for action in ("save", "restore"):
                measure, size, count = job(bench, proxy, contender, action, tree, bench.output)
                requests[contender, action, tree] = count
                if tree != "leaf":
                    runs.setdefault((contender, action), []).append(measure)
            objects[contender, tree] = objects_in("s3:slow")
            run(servers.rclone("purge", "s3:slow"))

    raw = Measure(size / servers.SLOW_LINK.total_rate, 0)

    def per_gib(name: str, count: int, constant: int, most: int) -> dict[str, bool]:
        rate = (count - constant) / (size / 2**30)
        return {f"{most} {name} a GiB (it has {constant} + {rate:.1f} a GiB)": rate <= most}

    for action in ("save", "restore"):
        label, ours = f"1.2 GB, slow store, {action}", summary(runs["tensorferry", action])
        yield Row(label, ours, "raw bytes at 60 MB/s", raw, 1 / LEAST_SPEED, memory_bound("0.6B"))
        yield Row(label, ours, "Orbax", summary(runs["Orbax", action]), 1)
        counts = (requests["tensorferry", action, tree] for tree in ("1.2GB", "leaf"))
        targets = per_gib("requests", next(counts), next(counts), REQUESTS_PER_GIB)
        if action == "save":
            counts = (objects["tensorferry", tree] for tree in ("1.2GB", "leaf"))
            targets |= per_gib("objects", next(counts), next(counts), OBJECTS_PER_GIB)
        yield Row(f"{label}, counts", ours, other_targets=targets)


GROUPS: Groups = {"slow-store": slow_store}
