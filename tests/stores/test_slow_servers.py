"""Stores that throttle, and requests that stall."""

import contextlib
import threading
import time
from urllib.parse import unquote

import numpy as np
import pytest

import tensorferry
from benchmarks import servers
from support import cli, weights
from support.saves import save_steps, value_at

SLOW_DOWN = (503, b"<Error><Code>SlowDown</Code></Error>", {})


def is_write(request):
    return request.method in ("PUT", "POST")


class TokenBucket:
    """Lets `rate` writes a second through, and gives `refusal` to the others."""

    def __init__(self, rate, refusal):
        self.rate, self.refusal, self.due, self.lock = rate, refusal, 0.0, threading.Lock()

    def __call__(self, request):
        with self.lock:
            now = time.monotonic()
            if is_write(request) and now < self.due:
                return self.refusal
            if is_write(request):
                self.due = max(self.due, now - 4 / self.rate) + 1 / self.rate
            return None


@contextlib.contextmanager
def holding_one(bucket, matches):
    """Holds the first request that `matches`. When the block ends, that request goes on to the server."""
    first, gate, held, answered = threading.Lock(), threading.Event(), [], threading.Event()
    relay = servers.Forwarder.relay

    def hold(request):
        if matches(request) and first.acquire(blocking=False):
            held.append(threading.current_thread())
            gate.wait(50)

    def note_answer(self, *args):
        if threading.current_thread() in held:
            answered.set()
        relay(self, *args)

    bucket.proxy.fault = hold
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(servers.Forwarder, "relay", note_answer)
        try:
            yield
            assert held
            assert not answered.is_set()
        finally:
            gate.set()
        held[0].join(60)


@pytest.mark.parametrize("refusal", [429, SLOW_DOWN], ids=["429", "SlowDown"])
def test_a_save_gets_through_a_token_bucket(s3, refusal):
    state = {f"w{i}": np.full(3, i) for i in range(20)}
    s3.proxy.fault = TokenBucket(30, refusal)
    tensorferry.save(s3 / "out", state, ocdbt=False)
    assert s3.proxy.faults
    assert cli.digests(s3 / "out") == weights.digests(state)


@pytest.mark.full
def test_throttling_is_waited_out_for_longer_than_a_fault(s3):
    refusals = iter([SLOW_DOWN] * 15)
    s3.proxy.fault = lambda request: (
        next(refusals, None) if is_write(request) and "/d/" in request.path else None
    )
    assert value_at(save_steps(s3 / "run", [1])) == 1
    assert len(s3.proxy.faults) == 15


def test_a_stalled_read_is_raced(s3):
    run = save_steps(s3 / "run", [1])
    with holding_one(s3, lambda request: "range" in request.headers):
        assert value_at(run) == 1


def test_a_download_that_stalls_midway_goes_on_with_a_new_request(s3, tmp_path, monkeypatch):
    arrays = dict(w=np.arange(1 << 19))
    source = s3.upload(weights.write_weights(tmp_path / "m.safetensors", arrays), "source")
    carry, first, gate = servers.Forwarder.carry, threading.Lock(), threading.Event()
    passed = []

    def stall(self, piece, direction):
        if self.meter.bytes + direction.bytes > 1 << 20 and first.acquire(blocking=False):
            passed.append(gate.wait(50))
        return carry(self, piece, direction)

    monkeypatch.setattr(servers.Forwarder, "carry", stall)
    try:
        assert cli.digests(source) == weights.digests(arrays)
        assert first.locked()
        assert not passed
    finally:
        gate.set()


@pytest.mark.parametrize(
    "part", ["/d/", *(pytest.param(name, marks=pytest.mark.full) for name in ("_METADATA", "commit_success"))]
)
def test_a_stalled_write_is_raced_and_may_land_after_the_commit(bucket, part):
    with holding_one(bucket, lambda request: is_write(request) and part in unquote(request.path)):
        run = save_steps(bucket / "run", [1])
        committed = bucket.files()
    assert (value_at(run), bucket.files()) == (1, committed)


@pytest.mark.full
def test_a_flag_and_a_page_that_land_after_the_commit_do_not_undo_it(s3):
    """The two would make the step's files look like those of an unfinished save."""
    held, gate = {}, threading.Event()

    def hold(request):
        for ending in ("/1/.orbax-checkpoint-tmp", "-0"):
            if is_write(request) and request.path.endswith(ending) and ending not in held:
                held[ending] = threading.current_thread()
                gate.wait(50)

    s3.proxy.fault = hold
    try:
        run = save_steps(s3 / "run", [1])
    finally:
        gate.set()
    for thread in held.values():
        thread.join(60)
    assert len([name for name in s3.files() if ".orbax-checkpoint-tmp" in name]) == 2
    assert value_at(run) == 1
    save_steps(run, [2])
    assert value_at(run, step=1) == 1


@pytest.mark.full
def test_a_store_that_holds_every_write_for_over_a_minute_does_not_fail_a_save(s3):
    state = dict(w=np.random.default_rng(0).integers(1 << 62, size=1 << 21))
    ends = []

    def hold(request):
        if request.method == "PUT" and "/d/" in request.path and not ends:
            ends.append(time.monotonic() + 75)
        if request.method == "PUT" and ends:
            time.sleep(max(ends[0] - time.monotonic(), 0))

    s3.proxy.fault = hold
    tensorferry.save(s3 / "out", state)
    assert cli.digests(s3 / "out") == weights.digests(state)
