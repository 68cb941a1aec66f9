"""The rows for byte planes and Ray."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks import local_ray, servers
from benchmarks.bench import Bench, Groups, Row
from benchmarks.measure import Measure, measure, run, summary

ROOT = Path(__file__).resolve().parents[1]
MOST_SHARE = 0.69
# With so little memory a worker has few requests in flight, so it waits for the store, not a processor.
DELAY_SECONDS, WORKER_MEMORY = 0.2, "32MiB"


def planes(bench: Bench) -> Iterator[Row]:
    model = ROOT / run([ROOT / "scripts/download-model.sh"]).strip()
    bench.output.parent.mkdir(parents=True, exist_ok=True)
    printed = run([*bench.python, "-m", "benchmarks.planes", model, bench.repeats, bench.output])
    result = json.loads(printed.splitlines()[-1])
    share, theirs = result["shares"]["planes"], result["shares"]["Orbax"]
    size = {f"{MOST_SHARE} of raw": share <= MOST_SHARE}
    for job, measures in result["jobs"].items():
        ours, peer = Measure(*measures["planes"]), Measure(*measures["Orbax"])
        label = f"SmolLM2 in planes ({share:.3f} of raw), {job}"
        yield Row(label, ours, f"Orbax ({theirs:.3f})", peer, 1, other_targets=size)


def on_nodes(nodes: int, bench: Bench, environment: dict[str, str], source: str) -> Measure:
    with local_ray.running(bench.inputs.program.parent / "python", os.environ | environment, nodes) as ray:
        words = ("convert", source, "s3://bench/out", "--ray", ray.address, "--memory", WORKER_MEMORY)
        runs = []
        for _ in range(bench.repeats):
            with mock.patch.dict(os.environ, ray.environment):
                runs.append(measure([sys.executable, "-m", "tensorferry", *words], bench.output))
            run(servers.rclone("purge", "s3:bench/out"))
        return summary(runs)


def ray(bench: Bench) -> Iterator[Row]:
    source = bench.inputs.hf("0.6B")
    with servers.own_s3(bench.inputs.folder) as url, servers.Proxy(url, DELAY_SECONDS) as proxy:
        run(servers.rclone("copy", source, "s3:bench/source"))
        one, two = (
            on_nodes(nodes, bench, dict(AWS_ENDPOINT_URL=proxy.url), "s3://bench/source") for nodes in (1, 2)
        )
    job = "0.6B between delayed buckets, two Ray workers"
    yield Row(job, two, "one worker", one, 1 / 1.7)


GROUPS: Groups = {"planes": planes, "ray": ray}
