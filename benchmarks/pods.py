"""Llama 405B with Adam on simulated hosts, with no tensor data.

tests/pod/simulate.cc runs the product's manager, planner and commit, with a thread for each host. Its rounds
are then played again through the product's `Channel` and JAX's real coordination service. The bytes of a
restore are counted from the product's plan of who reads what.
"""

import itertools
import json
import math
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import Bench, Groups, Row
from benchmarks.measure import Measure, run

DEVICES_PER_HOST = 4
ELEMENT_BYTES = 4
SAMPLED_HOSTS = 8
# One process cannot play many more against the real service. A host's calls do not depend on the size.
MOST_REPLAYED_HOSTS = 1024


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axis: int  # the one that FSDP cuts, or -1


def llama(hidden: int, mlp: int, layers: int, heads: int) -> list[Array]:
    """MaxText's scanned layout, with Adam's two moments."""
    arrays = [
        Array("embedding", (128256, hidden), 1),
        Array("logits", (hidden, 128256), 0),
        Array("norm", (hidden,), -1),
        *(Array(name, (hidden, layers), -1) for name in ("pre_norm", "post_norm")),
        *(Array(name, (hidden, layers, mlp), 0) for name in ("wi_0", "wi_1")),
        Array("wo", (mlp, layers, hidden), 2),
        Array("query", (hidden, layers, heads, 128), 0),
        *(Array(name, (hidden, layers, 8, 128), 0) for name in ("key", "value")),
        Array("out", (heads, layers, 128, hidden), 3),
    ]
    return [each._replace(name=f"{part}/{each.name}") for part in ("params", "mu", "nu") for each in arrays]


MODELS = {
    "8B": llama(4096, 14336, 32, 32),
    "70B": llama(8192, 28672, 80, 64),
    "405B": llama(16384, 53248, 126, 128),
}


@dataclass
class Pod:
    arrays: list[Array]
    hosts: int
    shards: int  # devices beyond this many are replicas

    def simulate(self, program: Path) -> dict[str, Any]:
        words = [str(word) for word in (program, self.hosts, DEVICES_PER_HOST, self.shards)]
        done = subprocess.run(
            words, input=json.dumps(self.arrays), stdout=subprocess.PIPE, text=True, check=True
        )
        return dict(json.loads(done.stdout))

    def bytes_read(self, host: int, tiles: list[list[int]], other_axes: bool) -> int:
        """Counts the tiles that `host` reads. With `other_axes`, the far end of each shape is cut."""
        from tensorferry._boxes import Chunking, joined
        from tensorferry._replicas import ReplicatedArray, Shards, boxes_to_read

        replica_hosts = self.shards // DEVICES_PER_HOST
        team = tuple(range(host % replica_hosts, self.hosts, replica_hosts))
        planned = []
        for (_, shape, axis), tile in zip(self.arrays, tiles, strict=True):
            if axis >= 0 and other_axes:
                axis = len(shape) - 1 if axis == 0 else 0
            count = math.gcd(shape[axis], self.shards) if axis >= 0 else 1
            shard = tuple(size // count if each == axis else size for each, size in enumerate(shape))
            devices = range(host * DEVICES_PER_HOST, (host + 1) * DEVICES_PER_HOST)
            origins = {
                tuple(device % count * size * (each == axis) for each, size in enumerate(shard))
                for device in devices
            }
            period = max(count // DEVICES_PER_HOST, 1)
            holders = team if count == self.shards else tuple(range(host % period, self.hosts, period))
            chunking = Chunking(tuple(tile), tuple(range(len(shape))))
            planned.append(
                ReplicatedArray(
                    shape, ELEMENT_BYTES, chunking, Shards(shard, dict.fromkeys(origins, holders))
                )
            )
        replicated = [each for each in planned if len(next(iter(each.shards.holders.values()))) > 1]
        shares = dict(zip(map(id, replicated), boxes_to_read(replicated, host), strict=True))
        total = 0
        for array, tile in zip(planned, tiles, strict=True):
            boxes = shares.get(id(array))
            if boxes is None:
                boxes = joined(array.shards.holders, array.shards.shape, array.chunking)
            total += (
                len({cell for box in boxes for cell in cells_of(box, tile)}) * math.prod(tile) * ELEMENT_BYTES
            )
        return total


def cells_of(box: tuple[tuple[int, ...], tuple[int, ...]], tile: list[int]) -> Iterator[tuple[int, ...]]:
    spans = zip(*box, tile, strict=True)
    return itertools.product(
        *(range(start // cell, -(-(start + size) // cell)) for start, size, cell in spans)
    )


class CountingClient:
    def __init__(self, client: Any) -> None:
        self.client, self.calls = client, 0

    def __getattr__(self, name: str) -> Any:
        self.calls += 1
        return getattr(self.client, name)


def replay(hosts: int, rounds: list[dict[str, Any]]) -> tuple[int, float]:
    """Returns the most calls that a host makes for one save, and the seconds of the blocking rounds."""
    import jax
    from jax._src.distributed import global_state

    from tensorferry._process_group import Channel, on_all_processes

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

    def host(rank: int) -> tuple[int, float]:
        client = CountingClient(global_state.client)
        channel, start, pause = Channel(client, "pod", range(hosts), rank), time.perf_counter(), 0.0
        with on_all_processes(channel, begins_call=True):  # Python's own round checks the arguments.
            pass
        for each in rounds:
            verdict = bytes(each["verdict_bytes"])
            channel.decide(bytes(each["message_bytes"] // hosts), lambda _: verdict)  # noqa: B023
            pause = time.perf_counter() - start if each["blocks_the_loop"] else pause
        return client.calls, pause

    with ThreadPoolExecutor(hosts) as pool:
        calls, pauses = zip(*pool.map(host, range(hosts)), strict=True)
    jax.distributed.shutdown()
    return max(calls), max(pauses)


def in_python(bench: Bench, function: str, *arguments: object) -> Any:
    """Calls a function of this module in a process that has the package."""
    code = f"import json, benchmarks.pods as pods; print(json.dumps(pods.{function}(*{arguments!r})))"
    return json.loads(run([*bench.python, "-c", code]).splitlines()[-1])


def shares_read(model: str, hosts: int, shards: int, tiles: list[list[int]], other_axes: bool) -> list[int]:
    pod = Pod(MODELS[model], hosts, shards)
    sampled = sorted({(hosts - 1) * number // (SAMPLED_HOSTS - 1) for number in range(SAMPLED_HOSTS)})
    return [pod.bytes_read(host, tiles, other_axes) for host in sampled]


def simulator(bench: Bench) -> Path:
    return bench.inputs.program.with_name("simulate_pod")


def coordination(bench: Bench) -> Iterator[Row]:
    for hosts in (64, 1024, 4096):
        pod = Pod(MODELS["405B"], hosts, min(hosts * DEVICES_PER_HOST, 4096))
        runs = [pod.simulate(simulator(bench)) for _ in range(bench.repeats)]
        rounds = runs[0]["rounds"]
        blocking = 1 + sum(each["blocks_the_loop"] for each in rounds)
        calls, _ = in_python(bench, "replay", min(hosts, MOST_REPLAYED_HOSTS), rounds)
        label = f"405B on {hosts:,} simulated hosts"
        cpu = statistics.median(max(each["cpu_seconds"][1:]) for each in runs)
        targets = {f"4 blocking rounds ({blocking})": blocking <= 4, f"20 calls ({calls})": calls <= 20}
        yield Row(f"{label}, CPU of a host", Measure(cpu, 0), most_seconds=1, other_targets=targets)
        seconds = statistics.median(sum(one["judge_seconds"] for one in each["rounds"]) for each in runs)
        # The messages are in the service, in Python and in the extension at once.
        peak = max(one["judge_bytes"] + 3 * one["message_bytes"] for each in runs for one in each["rounds"])
        yield Row(
            f"{label}, the leader", Measure(cpu + seconds, peak / 2**20), most_seconds=15, most_mib=2048
        )


def ratio_row(job: str, ratio: float, most: float | None) -> Row:
    return Row(f"{job}: {ratio:.3f}", Measure(0, 0), other_targets={f"{most}": ratio <= most} if most else {})


def balance(bench: Bench) -> Iterator[Row]:
    for model, hosts, shards in (("8B", 32, 4), ("70B", 512, 64)):
        written = Pod(MODELS[model], hosts, shards).simulate(simulator(bench))["written"]
        yield ratio_row(
            f"{model}, 32 replicas, most written over the mean", max(written) / statistics.mean(written), 1.1
        )


def bytes_read(bench: Bench) -> Iterator[Row]:
    """Each host also reads all of the step's metadata."""
    hosts = 4096 // DEVICES_PER_HOST
    for saved, restored, other_axes in (
        (4096, 4096, False),
        (1024, 4096, False),
        (256, 4096, False),
        (1024, 1024, False),
        (4096, 128, False),
        (1024, 4096, True),
    ):
        step = Pod(MODELS["405B"], min(saved, hosts * DEVICES_PER_HOST) // DEVICES_PER_HOST, saved)
        found = step.simulate(simulator(bench))
        shares = in_python(bench, "shares_read", "405B", hosts, restored, found["tiles"], other_axes)
        share = (sum(found["written"]) + found["metadata_bytes"]) / hosts
        label = f"405B in {saved:,} shards, read in {restored:,}{' along other axes' * other_axes}"
        for what, read in (("the job", statistics.mean(shares)), ("the busiest host", max(shares))):
            yield ratio_row(
                f"{label}, {what}", (read + found["metadata_bytes"]) / share, None if other_axes else 1.1
            )


GROUPS: Groups = {"coordination": coordination, "replicas": balance, "bytes-read": bytes_read}
