"""Ctrl-C and forks while the package waits for a store that keeps failing, or for another process."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tensorferry
from support import cli, processes
from tensorferry import CheckpointManager, Error

TREE = dict(w=np.arange(1 << 12))
PATIENCE_SECONDS = 120


@pytest.fixture
def outage(s3, monkeypatch):
    """Gives a function that makes matching requests fail for ever, and returns an event for the first."""
    monkeypatch.setenv("TENSORFERRY_MAX_ATTEMPTS", "1000000")

    def begin(matches=lambda request: request.method == "PUT" and "/d/" in request.path):
        reached = threading.Event()
        s3.proxy.fault = lambda request: (reached.set() or 503) if matches(request) else None
        return reached

    yield begin
    s3.proxy.fault = lambda _: None


def end_outage(s3):
    s3.proxy.fault = lambda _: None


def assert_interrupted(call, reached=None):
    """Presses Ctrl-C once `reached` is set. `call` would never return by itself."""
    began = threading.Event()

    def press():
        began.wait()
        if reached:
            reached.wait(PATIENCE_SECONDS)
        time.sleep(0.2)  # The test holds without it, but then the signal mostly comes before the wait.
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            began.set()
            call()
    finally:
        signal.signal(signal.SIGINT, before)


def test_every_wait_for_a_save_ends_and_the_save_goes_on(s3, outage):
    manager = CheckpointManager(s3 / "run")
    reached = outage()
    manager.save(1, TREE)
    for call in (
        manager.wait_until_finished,
        manager.close,
        manager.all_steps,
        manager.restore,
        lambda: manager.metadata(1),
        lambda: manager.save(2, TREE),
        lambda: tensorferry.load_state(TREE, manager=manager),
    ):
        assert_interrupted(call, reached)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(manager.wait_until_finished)
        assert_interrupted(manager.all_steps)
        end_outage(s3)
        other.result()
    assert manager.save(2, TREE)
    manager.close()
    assert manager.all_steps() == [1, 2]
    np.testing.assert_array_equal(manager.restore(1)["w"], TREE["w"])


def test_a_second_wait_reports_the_failure(s3, outage):
    manager = CheckpointManager(s3 / "run")
    reached = outage()
    manager.save(1, TREE)
    assert_interrupted(manager.wait_until_finished, reached)
    s3.proxy.fault = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(Error, match="403"):
        manager.wait_until_finished()


@pytest.mark.parametrize(
    "options", [dict(asynchronous=False), dict(staging_memory="32MiB")], ids=["waits", "outgrown"]
)
def test_a_save_that_still_reads_the_arrays_is_dropped(s3, outage, options):
    tree = dict(w=np.ones(1 << 24 if "staging_memory" in options else 1 << 12, np.float32))
    with CheckpointManager(s3 / "run", **options) as manager:
        assert_interrupted(lambda: manager.save(1, tree), outage())
        end_outage(s3)
        assert manager.all_steps() == []
        assert manager.save(1, TREE)
    np.testing.assert_array_equal(manager.restore(1)["w"], TREE["w"])


def test_every_read_ends(s3, outage):
    with CheckpointManager(s3 / "run") as manager:
        manager.save(1, TREE)
    for call in (
        manager.all_steps,
        manager.restore,
        lambda: CheckpointManager(s3 / "run"),
        lambda: tensorferry.open(s3 / "run"),
        lambda: tensorferry.restore(s3 / "run"),
        lambda: tensorferry.load_state(TREE, state_path=s3 / "run"),
    ):
        # A store that has never answered is given up on soon.
        answered = iter([False])
        assert_interrupted(call, outage(lambda _, answered=answered: next(answered, True)))
    end_outage(s3)
    assert manager.all_steps() == [1]


def test_a_restore_calls_back_on_the_callers_thread_and_may_be_interrupted_there(tmp_path):
    def interrupt(*_):
        assert threading.current_thread() is threading.main_thread()
        assert manager.all_steps() == [1]
        raise KeyboardInterrupt

    with CheckpointManager(tmp_path) as manager:
        manager.save(1, dict(w=1))
        with (
            mock.patch("tensorferry._restore.RestoreRequest.read", interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            manager.restore()
        assert manager.restore() == dict(w=1)


def test_a_wait_for_another_process_ends_and_that_process_is_told(tmp_path):
    def job(index):
        manager = CheckpointManager(tmp_path / "run")
        if index == 0:
            assert_interrupted(lambda: manager.save(1, dict(w=1)))
            (tmp_path / "interrupted").touch()
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.05)
        return manager

    def told(index):
        with pytest.raises(Error, match="process 0 was interrupted"):
            job(index).save(1, dict(w=1))
        with CheckpointManager(tmp_path / "run") as manager:
            time.sleep(index)
            manager.save(1, dict(w=1))
        return manager.all_steps()

    assert processes.run(2, told) == [[1], [1]]


def start_script(url, text):
    head = f"""
import os, signal, sys, time, numpy, tensorferry
signal.signal(signal.SIGINT, signal.default_int_handler)
url = {url!r}
manager = tensorferry.CheckpointManager(url)
manager.save(1, dict(w=numpy.ones(4096)))
manager.wait_until_finished()
"""
    return subprocess.Popen(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", head + textwrap.dedent(text)],
        env=os.environ | dict(PYTHONPATH=str(cli.ROOT / "build/python")),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def is_data_of_step_2(request):
    return request.method == "PUT" and "/2/" in request.path and "/d/" in request.path


@pytest.mark.parametrize("block", ["if True", "with manager"])
def test_a_second_ctrl_c_ends_a_program_whose_save_cannot_finish(s3, outage, block):
    reached = outage(is_data_of_step_2)
    text = f"""
        manager.save(2, dict(w=numpy.ones(4096)))
        def announcing(wait):
            return lambda *args: (print(flush=True), wait(*args))
        tensorferry._exit._finish = announcing(tensorferry._exit._finish)
        manager.wait_until_finished = announcing(manager.wait_until_finished)
        {block}:
            print(flush=True)
            while True:
                time.sleep(0.1)
    """
    with start_script(s3 / "run", text) as script:
        try:
            assert reached.wait(PATIENCE_SECONDS)
            for _ in range(2):
                script.stdout.readline()
                script.send_signal(signal.SIGINT)
            assert script.wait(PATIENCE_SECONDS) == 128 + signal.SIGINT
        finally:
            script.kill()
    assert CheckpointManager(s3 / "run").all_steps() == [1]


@pytest.mark.parametrize("ending", ["pass", "del manager", "manager.__exit__()"])
def test_a_fork_during_a_save_harms_neither_side(s3, outage, ending):
    reached = outage(is_data_of_step_2)
    text = f"""
        manager.save(2, dict(w=numpy.full(4096, 2)))
        input()
        if (child := os.fork()) == 0:
            signal.alarm({PATIENCE_SECONDS})
            for call in (lambda: manager.save(3, dict(w=3)), lambda: manager.wait_until_finished()):
                try:
                    call()
                    os._exit(3)
                except tensorferry.Error as error:
                    assert "is a fork of it" in str(error)
            assert tensorferry.CheckpointManager(url).restore()["w"][0] == 1
            {ending}
            sys.exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
        manager.close()
    """
    with start_script(s3 / "run", text) as script:
        try:
            assert reached.wait(PATIENCE_SECONDS)
            print(file=script.stdin, flush=True)
            assert script.stdout.readline() == "0\n"
            end_outage(s3)
            assert script.wait(PATIENCE_SECONDS) == 0
        finally:
            script.kill()
    assert tensorferry.restore(s3 / "run")["w"][0] == 2
