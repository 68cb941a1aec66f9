"""What S3 and Cloud Storage may answer, played by a proxy before MinIO and the emulator."""

import itertools
import json
import os
import signal
import subprocess
import threading
import urllib.parse

import numpy as np
import pytest

from support import cli, weights

CONDITIONS = {"if-match", "if-none-match"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is an upload of several parts, and does not compress."""
    draw = np.random.default_rng(0)
    arrays = {name: draw.integers(1 << 32, size=1_400_000, dtype=np.uint32) for name in "ab"}
    return weights.write_weights(tmp_path_factory.mktemp("model") / "model.safetensors", arrays)


@pytest.fixture
def small(tmp_path):
    return weights.write_weights(tmp_path / "small.safetensors", dict(w=np.arange(5)))


def once(fault, when):
    faults = iter([fault])
    return lambda request: next(faults, None) if when(request) else None


def json_answer(content, status=200):
    return status, json.dumps(content).encode(), {}


def has_tensors(request):
    return "partNumber" in request.path or ("/d/" in request.path and request.method == "PUT")


def is_conditional(request):
    return bool(CONDITIONS & request.headers.keys()) or "ifGenerationMatch" in request.path


def s3_error(status, code, words=""):
    return status, f"<Error><Code>{code}</Code><Message>{words}</Message></Error>".encode(), {}


def run_unit_tests(bucket, *names):
    """Runs those of tests/unit/bucket_test.cc whose names begin so."""
    chosen = ":".join(f"Stores/RealBucket.{name}*" for name in names)
    command = [cli.ROOT / "build/unit_tests", f"--gtest_filter={chosen}"]
    environment = os.environ | dict(TENSORFERRY_TEST_STORES=bucket.url)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-5000:]
    assert done.stdout.count("[       OK ]") == len(names)


@pytest.mark.parametrize("one_in", [1, 2])
def test_a_conditional_write_whose_answer_is_lost_is_no_conflict(bucket, one_in):
    """With 2, libcurl's own second try gets through."""
    turns = itertools.count()
    bucket.proxy.fault = lambda each: "lose" if is_conditional(each) and next(turns) % one_in == 0 else None
    run_unit_tests(bucket, "TakesItsOwnWrite", "SwapsOnly", "RemovesOnly")


def test_a_conditional_write_that_meets_another_is_sent_again(s3):
    s3.proxy.fault = once(s3_error(409, "ConditionalRequestConflict"), is_conditional)
    run_unit_tests(s3, "MovesAFileOver")
    assert s3.proxy.faults


def test_a_server_without_preconditions_is_asked_what_is_there(s3):
    s3.proxy.fault = lambda request: s3_error(501, "NotImplemented") if is_conditional(request) else None
    run_unit_tests(s3, "ReplacesOnly", "MovesAFileOver", "RemovesOnly")


def test_a_delete_names_the_version_that_it_is_for(bucket):
    """Otherwise one that the server applies late would take a newer object of that name."""
    run_unit_tests(bucket, "RemovesOnly", "MovesAFileOver", "RemovesThePlaceholders")
    deletes = [
        each for each in bucket.proxy.requests if each.method == "DELETE" and "uploadId" not in each.path
    ]
    assert deletes
    assert all(map(is_conditional, deletes))


def test_a_child_that_is_forked_among_requests_can_make_its_own(s3):
    run_unit_tests(s3, "ServesAChild")


@pytest.mark.parametrize("flags", [["orbax"], ["safetensors"], ["safetensors", "--resume"]])
def test_an_upload_that_is_garbled_on_its_way_is_refused_and_sent_again(s3, model, flags):
    s3.proxy.fault = once("garble", has_tensors)
    cli.convert(model, s3 / "out", "--to", *flags)
    assert s3.proxy.faults
    assert cli.digests(s3 / "out") == cli.digests(model)


@pytest.mark.parametrize(
    "refusal",
    [
        s3_error(400, "InvalidArgument", "Unsupported header x-amz-checksum-crc32c"),
        s3_error(501, "NotImplemented"),
    ],
)
def test_a_server_that_knows_no_crc_gets_another_checksum(s3, model, refusal):
    garble = once("garble", has_tensors)
    s3.proxy.fault = lambda each: refusal if "x-amz-checksum-crc32c" in each.headers else garble(each)
    cli.convert(model, s3 / "out", "--to", "orbax")
    assert refusal in s3.proxy.faults
    assert "garble" in s3.proxy.faults
    assert cli.digests(s3 / "out") == cli.digests(model)


@pytest.mark.parametrize(
    "code", ["ThrottlingException", "RequestTimeoutException", "PriorRequestNotComplete"]
)
def test_a_400_that_may_pass_is_tried_again(s3, small, code):
    s3.proxy.fault = once(s3_error(400, code), has_tensors)
    cli.convert(small, s3 / "out", "--to", "orbax")
    assert s3.proxy.faults


def test_one_404_does_not_make_a_listed_object_missing(bucket, small):
    source = bucket.upload(small, "source")
    bucket.proxy.fault = once(404, lambda request: "range" in request.headers)
    assert cli.digests(source) == cli.digests(small)
    assert bucket.proxy.faults


def test_an_object_that_is_removed_mid_read_is_not_called_damaged(bucket, small):
    source = f"{bucket.upload(small, 'source')}/{small.name}"

    def remove(request):
        if "range" in request.headers:
            bucket.rclone("deletefile", source)

    bucket.proxy.fault = remove
    assert f"{source} was removed while it was being read" in cli.error("inspect", source)


def test_the_one_folder_that_a_policy_grants_can_be_written_and_read(s3, small):
    def policy(request):
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(request.path).query, True))
        key = query.get("prefix", request.path.split("/", 2)[2])
        return None if key.startswith("team/") else 403

    s3.proxy.fault = policy
    cli.convert(small, s3 / "team", "--to", "orbax")
    assert cli.digests(s3 / "team") == cli.digests(small)
    assert "answers 403" in cli.error("inspect", s3 / "other")


def test_a_zonal_bucket_is_named_at_the_first_write(gcs, model):
    def zonal(request):
        if "/storageLayout" in request.path:
            return json_answer(dict(locationType="zone"))
        return json_answer(dict(error=dict(message="No.")), 400) if request.method == "POST" else None

    gcs.proxy.fault = zonal
    message = cli.error("convert", model, gcs / "out", "--to", "orbax")
    assert "is a zonal (Rapid) bucket" in message
    assert "write to a regional bucket" in message
    assert all(int(each.headers.get("content-length", 0)) < 4096 for each in gcs.proxy.requests)


def test_a_missing_part_is_not_taken_for_a_missing_bucket(gcs, model):
    gcs.proxy.fault = lambda request: 404 if "/compose" in request.path else None
    message = cli.error("convert", model, gcs / "out", "--to", "safetensors")
    assert "its upload has been dropped" in message
    assert "no bucket" not in message


def test_the_folders_of_parts_are_removed_where_they_are_real(gcs, model):
    cli.convert(model, gcs / "flat", "--to", "safetensors")
    assert not [each for each in gcs.proxy.requests if "/folders" in each.path]
    folders = set()

    def hierarchical(request):
        path, _, query = request.path.partition("?")
        query = dict(urllib.parse.parse_qsl(query))
        name = query.get("name", "")
        folders.update(name[: i + 1] for i, letter in enumerate(name) if letter == "/")
        if path.endswith("/storageLayout"):
            return json_answer(dict(hierarchicalNamespace=dict(enabled=True)))
        if path.endswith("/folders"):
            below = sorted(each for each in folders.copy() if each.startswith(query.get("prefix", "")))
            return json_answer(dict(items=[dict(name=each) for each in below]))
        if folder := urllib.parse.unquote(path.partition("/folders/")[2]):
            if folder == "out/" or any(each != folder and each.startswith(folder) for each in folders.copy()):
                return 409
            folders.discard(folder)
            return 204
        return None

    gcs.proxy.fault = hierarchical
    cli.convert(model, gcs / "out", "--to", "safetensors")
    assert any("parts" in each.path and "/folders/" in each.path for each in gcs.proxy.requests)
    assert not [folder for folder in folders if "parts" in folder]


def assert_ctrl_c_ends(args, is_waiting, **environment):
    """The wait that the command is in would last for a minute or more."""
    command = [cli.PROGRAM, *args]
    with subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert is_waiting(process)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT
        finally:
            process.kill()


@pytest.mark.full
@pytest.mark.parametrize("hung", ["all", "deletes"])
@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_ctrl_c_ends_the_clean_up_on_a_server_that_hangs(s3, model, to, hung):
    reached, over, stored = threading.Event(), threading.Event(), itertools.count()

    def hang(request):
        if has_tensors(request) and next(stored) > 0:
            reached.set()
        if reached.is_set() and (hung == "all" or request.method in ("PUT", "DELETE")):
            over.wait()
            return "reset"
        return None

    s3.proxy.fault = hang
    try:
        assert_ctrl_c_ends(["convert", model, s3 / "out", "--to", to], lambda _: reached.wait(120))
    finally:
        over.set()


def says_it_waits(process):
    return process.stderr.readline() == "waiting\n"


def test_ctrl_c_ends_a_credential_process(tmp_path):
    (tmp_path / "config").write_text("[default]\ncredential_process = echo waiting >&2; exec sleep 120")
    assert_ctrl_c_ends(["inspect", "s3://bucket/run"], says_it_waits, AWS_CONFIG_FILE=tmp_path / "config")


def test_ctrl_c_ends_the_look_up_of_a_name(tmp_path):
    """The resolver is a stand-in that never answers, so no name leaves this machine."""
    source = """#include <unistd.h>
        int getaddrinfo() { write(2, "waiting\\n", 8); for (;;) pause(); }"""
    build = ["cc", "-w", "-shared", "-fPIC", "-o", tmp_path / "resolver.so", "-xc", "-"]
    subprocess.run(build, input=source, text=True, check=True)
    environment = dict(
        LD_PRELOAD=tmp_path / "resolver.so", AWS_ENDPOINT_URL="http://s3.invalid", no_proxy="*"
    )
    assert_ctrl_c_ends(["inspect", "s3://bucket/run"], says_it_waits, **environment)
