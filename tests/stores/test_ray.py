"""One conversion on a Ray cluster of two nodes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import local_ray
from support import cli, stock_orbax
from support.advancing_run import two_step_run
from support.conditions import assert_mentions, files
from support.preempted import attempts_of, converting, pages, resumed_share
from support.weights import digests, flatten

PACKAGE = cli.ROOT / "build/python"
MODULE = (sys.executable, "-m", "tensorferry")


@pytest.fixture(scope="module")
def ray():
    with local_ray.running(PACKAGE) as cluster:
        yield cluster


def spread(ray, *words, **options):
    return converting(*words, "--ray", ray.address, "--json", program=MODULE, env=ray.environment, **options)


def report_of(process):
    printed, complaints = process.communicate(timeout=600)
    assert process.returncode == 0, complaints
    return json.loads(printed)


def held_writer(ray, driver, output, besides=None):
    """Waits for a worker that has a file of the output open, and suspends it there."""
    while True:
        assert driver.poll() is None, driver.communicate()
        for process in psutil.Process(ray.process.pid).children(recursive=True):
            try:
                if process.name().startswith("ray::") and process != besides:
                    process.suspend()
                    if any(file.path.startswith(str(output)) for file in process.open_files()):
                        return process
                    process.resume()
            except psutil.NoSuchProcess:
                pass
        time.sleep(0.005)


@pytest.mark.full
def test_a_killed_worker_s_lot_is_done_again(ray, midsize, tmp_path):
    with spread(ray, midsize, "out", "--compress", "planes", cwd=tmp_path) as driver:
        held_writer(ray, driver, tmp_path / "out").kill()
        report_of(driver)
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    wanted = cli.imported(midsize, tmp_path / "alone")
    assert digests(flatten(stock_orbax.restore(tmp_path / "out/0/items"))) == wanted


def test_the_function_gives_the_bytes_and_the_report_of_one_machine(ray, midsize, tmp_path):
    job = (
        "import json, sys, tensorferry\n"
        "report = tensorferry.convert(*sys.argv[1:3], to='safetensors', dtype='float16', ray=sys.argv[3])\n"
        "print(json.dumps(report))"
    )
    output, alone = tmp_path / "out", tmp_path / "alone"
    printed = subprocess.check_output(
        [sys.executable, "-c", job, midsize, output, ray.address], env=ray.environment
    )
    wanted = cli.convert(midsize, alone, "--to", "safetensors", "--dtype", "float16")
    assert json.loads(printed)["rounded"] == wanted["rounded"] != []
    assert files(output) == files(alone)
    assert all((output / path).read_bytes() == (alone / path).read_bytes() for path in files(alone))


def test_workers_quantize_as_one_machine_does(ray, midsize, tmp_path):
    output, alone = tmp_path / "out", tmp_path / "alone"
    with spread(ray, midsize, output, "--scheme", "NVFP4A16") as driver:
        report = report_of(driver)
    assert report["largest_errors"] == cli.convert(midsize, alone, "--scheme", "NVFP4A16")["largest_errors"]
    assert files(output) == files(alone)
    assert all((output / path).read_bytes() == (alone / path).read_bytes() for path in files(alone))


def test_workers_merge_the_step_that_the_driver_opened(ray, midsize, tmp_path):
    run, commit = two_step_run(midsize, ["model.layers.0.mlp.up_proj"], tmp_path)
    output = tmp_path / "out"
    with spread(ray, midsize, output, "--adapter", run) as driver:
        # The driver begins its output before it connects to Ray.
        while not attempts_of(output).exists() and driver.poll() is None:
            time.sleep(0.005)
        commit()
        report_of(driver)
    assert cli.digests(output) == cli.imported(midsize, tmp_path / "alone", "--adapter", run / "1")


@pytest.mark.full
def test_workers_quantize_into_a_bucket(s3, midsize, tmp_path):
    flags = ("--scheme", "W4A16")
    with local_ray.running(PACKAGE) as ray, spread(ray, midsize, s3 / "out", *flags) as driver:
        report_of(driver)
    copy = s3.download("out", tmp_path / "copy")
    assert cli.digests(copy) == cli.imported(midsize, tmp_path / "alone", *flags)
    assert files(copy) == files(tmp_path / "alone")


@pytest.mark.full
def test_workers_average_and_resize_as_one_machine_does(ray, midsize, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    for step, dtype in ((1, "float16"), (2, "bfloat16")):
        cli.convert(midsize, tmp_path / dtype, "--dtype", dtype)
        (tmp_path / dtype / "0").rename(run / f"{step}")
    flags = "--average", "last:2", "--vocab-size", 8100
    with spread(ray, run, tmp_path / "out", *flags) as driver:
        assert report_of(driver)["averaged"] == [1, 2]
    cli.convert(run, tmp_path / "alone", *flags)
    assert cli.digests(tmp_path / "out") == cli.digests(tmp_path / "alone")


@pytest.mark.full
@pytest.mark.parametrize("to", ["maxtext", "safetensors"])
def test_workers_write_one_output_in_a_bucket(bucket, midsize, tmp_path, to):
    with local_ray.running(PACKAGE) as ray, spread(ray, midsize, bucket / "out", "--to", to) as driver:
        report_of(driver)
    assert cli.report("diff", midsize, bucket.download("out", tmp_path / "copy"))["equal"]


@pytest.mark.full
def test_damage_that_a_worker_finds_stops_it_and_leaves_nothing(ray, midsize, tmp_path):
    cli.convert(midsize, tmp_path / "source")
    (damaged,) = (tmp_path / "source/0/items/d").glob("*000001")
    with damaged.open("r+b") as file:
        file.write(b"damage")
    with spread(ray, tmp_path / "source", tmp_path / "out") as driver:
        assert_mentions(driver.communicate()[1], "Ray worker", damaged.name, "checksum")
        assert driver.returncode == 2
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


@pytest.mark.full
@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_stopped_driver_is_resumed(ray, midsize, tmp_path, stop):
    output = tmp_path / "out"
    with spread(ray, midsize, output, "--resume") as driver:
        worker = held_writer(ray, driver, output)
        while pages(output) < 3:
            assert driver.poll() is None
            time.sleep(0.01)
        getattr(driver, stop)()
        assert ("kept in" in driver.communicate()[1]) == (stop == "terminate")
    if worker.is_running():
        worker.kill()
    with spread(ray, midsize, output, "--resume") as driver:
        assert 0 < resumed_share(report_of(driver)) < 1
    assert cli.report("diff", midsize, output)["equal"]


@pytest.mark.full
def test_a_lost_node_s_lots_go_to_the_other(midsize, tmp_path):
    with local_ray.running(PACKAGE) as ray, spread(ray, midsize, tmp_path / "out") as driver:
        first = held_writer(ray, driver, tmp_path / "out")
        workers = [first, held_writer(ray, driver, tmp_path / "out", besides=first)]
        nodes = [worker.parent() for worker in workers]
        ray.kill_second_node()
        while all(node.is_running() for node in nodes):
            time.sleep(0.01)
        for worker, node in zip(workers, nodes, strict=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume() if node.is_running() else worker.kill()
        report_of(driver)
    assert cli.report("diff", midsize, tmp_path / "out")["equal"]


def test_an_address_at_which_nothing_listens(midsize, tmp_path):
    with socket.socket() as unused:
        unused.bind((local_ray.LOOPBACK, 0))
        address = "{}:{}".format(*unused.getsockname())
        environment = os.environ | local_ray.SWITCHES | dict(PYTHONPATH=str(PACKAGE))
        with converting(
            midsize, tmp_path / "out", "--ray", address, program=MODULE, env=environment
        ) as driver:
            assert_mentions(driver.communicate()[1], "no Ray cluster answers", address)
            assert driver.returncode == 2
    assert list(tmp_path.iterdir()) == []


def test_the_native_program_hands_over_to_the_package_or_says_where_it_is(midsize, tmp_path):
    words = ["convert", str(midsize), str(tmp_path / "out"), "--ray", "auto", "--dry-run"]
    assert_mentions(cli.error(*words), "--ray needs", "python -m tensorferry convert")

    program = shutil.copy(cli.PROGRAM, tmp_path)
    script = tmp_path / "tensorferry-python"
    script.write_text(f"#!{sys.executable}\nfrom tensorferry.__main__ import main\nmain()\n")
    script.chmod(0o755)
    printed = subprocess.check_output([program, *words, "--json"], env=dict(PYTHONPATH=str(PACKAGE)))
    assert json.loads(printed)["dry_run"]
