"""The rows for byte planes and Ray."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from benchmarks import local_ray, servers
from benchmarks.measure import Measure, measure, run, summary
from benchmarks.rows import Bench, Row

ROOT = Path(__file__).resolve().parents[1]
# With so little memory a worker has few requests in flight, so it waits for the store, not a processor.
DELAY_SECONDS, WORKER_MEMORY = 0.05, "32MiB"


def planes(bench: Bench) -> Iterator[Row]:
    model = ROOT / run([ROOT / "scripts/download-model.sh"]).strip()
    python = ("env", f"PYTHONPATH={bench.inputs.program.parent}/python", sys.executable)
    bench.output.parent.mkdir(parents=True, exist_ok=True)
    printed = run([*python, "-m", "benchmarks.planes", model, bench.repeats, bench.output])
    result = json.loads(printed.splitlines()[-1])
    share, theirs = result["shares"]["planes"], result["shares"]["Orbax"]
    for job, measures in result["jobs"].items():
        ours, peer = Measure(*measures["planes"]), Measure(*measures["Orbax"])
        met = ours.seconds < peer.seconds and share <= 0.69
        label = f"SmolLM2 in planes ({share:.3f}), {job}"
        yield Row(label, ours, "0.69, and under 1x", met, f"Orbax ({theirs:.3f})", peer)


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
    with (
        mock.patch.dict(os.environ),
        servers.leave_the_clouds(),
        tempfile.TemporaryDirectory(dir=bench.inputs.folder) as folder,
        servers.minio(Path(folder)) as url,
        servers.Proxy(url, DELAY_SECONDS) as proxy,
    ):
        os.environ.update(servers.s3_environment(url))
        run(servers.rclone("copy", source, "s3:bench/source"))
        one, two = (
            on_nodes(nodes, bench, dict(AWS_ENDPOINT_URL=proxy.url), "s3://bench/source") for nodes in (1, 2)
        )
    job = "0.6B between delayed buckets, two Ray workers"
    yield Row(job, two, f"at most {1 / 1.7:.2f}x", 1.7 * two.seconds <= one.seconds, "one worker", one)


GROUPS: dict[str, Callable[[Bench], Iterator[Row]]] = {"planes": planes, "ray": ray}
