"""gs:// and s3://, on real servers. rclone and the stock tools judge what gets there."""

import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import tensorferry
from support import cli, stock_orbax, weights

MARKER = "commit_success.txt"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two parts of an upload. Above 16 MiB, rclone uploads in a way that the emulator gets wrong."""
    draw = np.random.default_rng(0)
    shapes = dict(a=(2048, 1000), b=(1024, 1900), c=(7,))
    folder = tmp_path_factory.mktemp("model")
    arrays = {name: draw.random(shape, np.float32) for name, shape in shapes.items()}
    weights.write_weights(folder / "model.safetensors", arrays)
    return folder


def digests_of(folder):
    return weights.digests(weights.read_weights(folder))


def is_download(request):
    return "range" in request.headers


def is_large_write(request):
    return int(request.headers.get("content-length", 0)) > 1 << 20


def interrupt(bucket, *args, when=is_large_write, by=signal.SIGKILL):
    """Runs a command until it makes a request for which `when` holds, and signals it while that fails."""
    reached = threading.Event()
    bucket.proxy.fault = lambda request: (reached.set() or 503) if when(request) else None
    with subprocess.Popen([cli.PROGRAM, *args], stderr=subprocess.DEVNULL) as process:
        assert reached.wait(120)
        process.send_signal(by)
    bucket.proxy.fault = lambda _: None
    assert process.returncode == -by


def test_every_store_conforms(s3, gcs, hub, tmp_path):
    hub.revisions["main"] = tmp_path
    for bucket in (s3, gcs):
        bucket.proxy.fail_one_in(10)
    stores = dict(TENSORFERRY_TEST_STORES=f"{s3.url} {gcs.url} {tmp_path}={hub.URL}")
    command = [cli.ROOT / "build/unit_tests", "--gtest_filter=Stores/*"]
    done = subprocess.run(command, env=os.environ | stores, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-5000:]
    assert all(f"IsAskedOrThrows/{scheme} " in done.stdout for scheme in ("s3", "gs", "hf"))
    assert s3.proxy.faults
    assert gcs.proxy.faults


def test_stock_orbax_reads_what_we_wrote_through_failures(bucket, model, tmp_path):
    source = bucket.upload(model, "source")
    bucket.proxy.fail_one_in(10)
    cli.convert(source, bucket / "out", "--to", "orbax")
    restored = stock_orbax.restore(bucket.download("out", tmp_path / "out"))
    assert weights.digests(restored) == digests_of(model)
    cli.convert(bucket / "out", bucket / "back", "--to", "safetensors")
    assert digests_of(bucket.download("back", tmp_path / "back")) == digests_of(model)
    assert bucket.proxy.faults
    assert not [key for key in bucket.files() if "tmp" in key]


@pytest.mark.parametrize("ocdbt", [True, False])
def test_we_read_what_stock_orbax_wrote(s3, model, tmp_path, ocdbt):
    stock_orbax.save(tmp_path / "item", weights.read_weights(model), use_ocdbt=ocdbt, use_zarr3=True)
    (tmp_path / "item" / MARKER).touch()
    assert cli.digests(s3.upload(tmp_path / "item", "item")) == digests_of(model)


@pytest.mark.parametrize(("compress", "has_planes"), [(None, True), ("none", False)])
def test_byte_planes_are_the_default_in_a_bucket_and_not_on_a_disk(s3, tmp_path, compress, has_planes):
    state = dict(w=np.ones(1 << 20, np.float32))
    local = tmp_path / "local"
    with tensorferry.CheckpointManager(s3 / "run", local_directory=local, compress=compress) as manager:
        manager.save(1, state)
    tensorferry.save(s3 / "saved", state, compress=compress)
    tensorferry.convert(s3 / "saved", s3 / "converted", to="orbax", compress=compress)

    def is_small(folder):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) < state["w"].nbytes

    assert not is_small(local)
    for name in ("run", "saved", "converted"):
        assert is_small(s3.download(name, tmp_path / name)) == has_planes


def test_every_command_takes_a_url(bucket, tiny, tmp_path):
    model = tiny("qwen3")
    report = cli.convert(model, bucket / "run/")
    assert f"load_parameters_path={bucket / 'run/0/items'}" in report["maxtext_args"]
    assert cli.report("inspect", bucket / "run/0/items")["family"] == "qwen3"
    cli.run("check", bucket / "run")
    cli.run("check", bucket / "run/0", "--against", bucket.upload(model, "hf"))
    cli.run("diff", bucket / "run", bucket / "hf")
    cli.convert(bucket / "run", tmp_path / "back", "--config", bucket / "hf/config.json")
    weights.assert_same_weights(tmp_path / "back", model)
    cli.convert(model, bucket / "one.safetensors")
    assert cli.digests(bucket / "one.safetensors") == digests_of(model)


def test_a_tensor_costs_about_one_request(s3, model):
    cli.convert(model, s3 / "out", "--to", "orbax")
    for source, most in ((s3.upload(model, "plain"), 20), (s3 / "out", 30)):
        s3.proxy.requests.clear()
        cli.run("check", source)
        assert len(s3.proxy.requests) <= most


def test_units_that_straddle_bands_of_rows_do_not_download_them_twice(s3, tmp_path):
    arrays = dict(w=np.random.default_rng(0).integers(1 << 16, size=(19_000, 1024), dtype=np.uint16))
    source = s3.upload(weights.write_weights(tmp_path / "m.safetensors", arrays), "source")
    cli.convert(source, s3 / "out", "--to", "orbax")
    ranges = [each.headers["range"][6:].split("-") for each in s3.proxy.requests if is_download(each)]
    assert sum(int(last) - int(first) for first, last in ranges) < 1.01 * arrays["w"].nbytes
    assert cli.digests(s3 / "out") == weights.digests(arrays)


def test_a_small_file_is_fetched_once(s3, tiny):
    cli.convert(tiny("qwen3"), s3 / "run")
    s3.proxy.requests.clear()
    cli.convert(s3 / "run", s3 / "back", "--dry-run")
    paths = [request.path for request in s3.proxy.requests if is_download(request)]
    assert len(paths) == len(set(paths)) > 3


def test_many_reads_are_in_flight_on_one_thread(s3, tmp_path):
    file = weights.write_weights(
        tmp_path / "m.safetensors", {f"w{i}": np.zeros(1 << 18, "f4") for i in range(8)}
    )
    source = s3.upload(file, "source")
    all_here = threading.Barrier(8, timeout=60)

    def hold(request):
        first, _, last = request.headers.get("range", "bytes=0-0").removeprefix("bytes=").partition("-")
        if int(last) - int(first) > 1 << 19:
            all_here.wait()

    s3.proxy.fault = hold
    cli.convert(source, tmp_path / "out", "--to", "orbax", "--threads", "1")
    assert not all_here.broken


@pytest.mark.full
def test_bucket_to_bucket_stays_within_the_budget(s3, tmp_path):
    arrays = {f"w{i}": np.full((2048, 2048), i, np.float32) for i in range(12)}
    source = s3.upload(weights.write_weights(tmp_path / "m.safetensors", arrays), "source")
    s3.proxy.delay = 0.03
    assert cli.peak_mib("convert", source, s3 / "out", "--to", "orbax", "--memory", "48MiB") < 48 + 32
    assert cli.digests(s3 / "out") == weights.digests(arrays)


@pytest.mark.full
def test_a_listing_of_several_pages_is_read_to_its_end(s3, tmp_path):
    arrays = {f"w{i}": np.full(3, i, np.int32) for i in range(520)}
    file = weights.write_weights(tmp_path / "m.safetensors", arrays)
    cli.convert(file, s3 / "out", "--to", "orbax", "--no-ocdbt")
    assert cli.digests(s3 / "out") == weights.digests(arrays)
    assert any("continuation-token" in request.path for request in s3.proxy.requests)


def test_an_empty_page_does_not_end_a_listing(gcs, model):
    source = gcs.upload(model, "source")
    page = (200, b'{"nextPageToken": "on"}', {})
    gcs.proxy.fault = lambda request: None if is_download(request) or "pageToken=on" in request.path else page
    assert cli.digests(source) == digests_of(model)


def test_an_answer_with_no_end_is_refused(gcs):
    gcs.proxy.fault = lambda _: (200, b"{}", {f"x-{i}": "x" * 1000 for i in range(280)})
    assert "its headers are too long" in cli.error("inspect", gcs / "run")
    gcs.proxy.fault = lambda request: (200, b'{"nextPageToken": "%d"}' % ("Token=0" in request.path), {})
    assert "its pages go in a circle" in cli.error("inspect", gcs / "run")


def test_a_listed_name_cannot_reach_outside_its_folder(s3, model):
    cli.convert(model, s3 / "out", "--to", "orbax")
    keys = ("out/d/../../kept", "elsewhere")
    listed = "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in keys)
    page = (200, f"<ListBucketResult>{listed}</ListBucketResult>".encode(), {})
    s3.proxy.fault = lambda request: page if request.path.endswith("type=2&prefix=out%2Fd%2F") else None
    cli.convert(model, s3 / "out", "--to", "safetensors", "--overwrite")
    assert s3.proxy.faults
    assert not [each for each in s3.proxy.requests if "kept" in each.path or "elsewhere" in each.path]


def test_a_bucket_with_object_lock_gets_the_digests_that_it_demands(s3, model, tmp_path):
    words = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests"
    refusal = (400, f"<Error><Code>InvalidRequest</Code><Message>{words}</Message></Error>".encode(), {})
    s3.proxy.fault = lambda each: (
        refusal if each.method == "PUT" and "content-md5" not in each.headers else None
    )
    cli.convert(model, s3 / "out", "--to", "safetensors")
    assert len(s3.proxy.faults) == 1
    assert digests_of(s3.download("out", tmp_path)) == digests_of(model)


def test_an_upload_that_arrives_damaged_is_sent_again(gcs, model, tmp_path):
    answers = iter([(200, b'{"crc32c": "AAAAAA=="}', {})])
    gcs.proxy.fault = lambda request: next(answers, None) if is_large_write(request) else None
    cli.convert(model, gcs / "out", "--to", "safetensors")
    assert len(gcs.proxy.faults) == 1
    assert digests_of(gcs.download("out", tmp_path)) == digests_of(model)


@pytest.mark.full
def test_more_parts_than_one_request_composes(gcs, tmp_path):
    arrays = {f"w{i}": np.full(1_400_000, i, np.float32) for i in range(40)}
    cli.convert(weights.write_weights(tmp_path / "m.safetensors", arrays), gcs / "m.safetensors")
    assert sum("/compose" in request.path for request in gcs.proxy.requests) == 3
    assert weights.digests(weights.read_weights(gcs.download("", tmp_path / "out"))) == weights.digests(
        arrays
    )


def test_two_failed_reads_are_survived(bucket, model):
    source = bucket.upload(model, "source")
    failures = iter([500, 500])
    bucket.proxy.fault = lambda request: next(failures, None) if is_download(request) else None
    assert cli.digests(source) == digests_of(model)
    assert bucket.proxy.faults == [500, 500]


def test_a_refusal_stops_at_once_and_names_the_object(bucket, model, tmp_path):
    source = bucket.upload(model, "source")
    bucket.proxy.fault = lambda request: 403 if is_download(request) else None
    message = cli.refusal(source, tmp_path / "out", "--to", "orbax")
    assert f"cannot read {source}/model.safetensors: the server answers 403" in message
    assert bucket.proxy.faults == [403]


def test_an_object_that_the_store_unpacks_is_not_cut_to_its_stored_size(gcs, tiny, tmp_path):
    source = gcs.upload(tiny("qwen3"), "source")
    unpacked = (200, b" " * 100_000, {"X-Goog-Stored-Content-Encoding": "gzip"})
    gcs.proxy.fault = lambda request: unpacked if "config.json?alt=media" in request.path else None
    assert "config.json: it is stored with Content-Encoding: gzip" in cli.refusal(source, tmp_path / "out")


def test_a_policy_may_allow_listing_only_below_one_folder(s3, model):
    s3.proxy.fault = lambda request: 403 if request.path.endswith("prefix=team") else None
    cli.convert(model, s3 / "team/out", "--to", "orbax")
    assert cli.digests(s3 / "team/out") == digests_of(model)


def test_a_failure_that_does_not_pass_ends_the_job_and_leaves_nothing(bucket, model, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_MAX_ATTEMPTS", "3")
    bucket.proxy.fault = lambda request: 503 if is_large_write(request) else None
    message = cli.error("convert", model, bucket / "out", "--to", "safetensors")
    assert f"cannot write {bucket / 'out/model.safetensors'}" in message
    assert "in 3 attempts: the server answers 503" in message
    assert bucket.files() == []


def test_an_error_inside_a_200_is_no_success(s3, model, tmp_path):
    failures = iter([(200, b" <Error><Code>InternalError</Code></Error>", {}), (200, b"  ", {}), "lose"])
    s3.proxy.fault = lambda each: (
        next(failures, None) if each.method == "POST" and "uploadId" in each.path else None
    )
    cli.convert(model, s3 / "out", "--to", "safetensors")
    assert len(s3.proxy.faults) == 3
    assert digests_of(s3.download("out", tmp_path)) == digests_of(model)


def test_a_source_that_is_replaced_mid_read_is_an_error(bucket, model, tmp_path):
    source = bucket.upload(model, "source")
    other = {name: -array for name, array in weights.read_weights(model).items()}
    file = weights.write_weights(tmp_path / "model.safetensors", other)
    first = threading.Lock()

    def replace(request):
        if is_download(request) and "=0-" not in request.headers["range"] and first.acquire(blocking=False):
            bucket.rclone("copy", "--ignore-times", file, source)

    bucket.proxy.fault = replace
    message = cli.refusal(source, tmp_path / "out", "--to", "orbax", "--memory", "8MiB")
    assert f"{source}/model.safetensors" in message
    assert "changed while it was being read" in message


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_a_killed_conversion_is_never_read_and_can_be_run_again(bucket, model, to):
    def is_late(request):
        return "tensorferry.json" in request.path and request.method != "GET"

    interrupt(bucket, "convert", model, bucket / "out", "--to", to, when=is_late)
    assert "is unfinished" in cli.error("inspect", bucket / "out")
    assert "is unfinished" in cli.error("check", bucket / "out")
    cli.convert(model, bucket / "out", "--to", to)
    assert cli.digests(bucket / "out") == digests_of(model)


def test_an_interrupt_ends_the_retries_and_clears_the_output(s3, model, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_MAX_ATTEMPTS", "1000000")
    interrupt(s3, "convert", model, s3 / "interrupted", "--to", "safetensors", by=signal.SIGINT)
    assert s3.files() == []
    # MinIO lists the uploads of all buckets.
    assert "interrupted" not in s3.rclone("backend", "list-multipart-uploads", s3.url)


def test_only_a_checkpoint_is_replaced_and_only_when_asked(bucket, model, tiny):
    cli.convert(model, bucket / "out", "--to", "orbax")
    before = bucket.files()
    assert "add --overwrite" in cli.error("convert", tiny("qwen3"), bucket / "out")
    assert "holds the source" in cli.error(
        "convert", bucket / "out", bucket / "out", "--to", "orbax", "--overwrite"
    )
    assert "not just a checkpoint" in cli.error("convert", tiny("qwen3"), bucket.url, "--overwrite")
    assert bucket.files() == before
    cli.convert(tiny("qwen3"), bucket / "out", "--overwrite")
    assert all(key.startswith("out/0/") for key in bucket.files())
    cli.run("diff", bucket / "out", tiny("qwen3"))


def test_a_checkpoint_without_its_marker_is_explained_checked_and_kept(bucket, tiny, tmp_path):
    cli.convert(tiny("qwen3"), tmp_path / "run")
    for marker in list(tmp_path.rglob(MARKER)):
        marker.unlink()
    run = bucket.upload(tmp_path / "run", "run")
    before = bucket.files()
    for path in (run, f"{run}/0", f"{run}/0/items"):
        message = cli.error("convert", path, tmp_path / "out")
        assert f"has no {MARKER}" in message
        assert f"tensorferry check {run}/0" in message
        report = cli.report("check", path)
        assert report["ok"]
        assert any(f"put an empty {MARKER} into {run}/0" in note for note in report["notes"])
    assert "exists" in cli.error("convert", tiny("qwen3"), run)
    assert bucket.files() == before


def test_what_is_absent_is_named(bucket, tmp_path):
    assert f"{bucket / 'nothing'} does not exist" in cli.error("inspect", bucket / "nothing")
    assert "bucket" in cli.error("inspect", f"{bucket.url}-absent/run").split("answers 404")[1]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://", "names no bucket"),
        ("gs://bucket/../other", "cannot have '..'"),
        ("s3://key:secret@bucket/run", "a bucket's name has only"),
        ("hf://datasets/org/name", "only the Hub's models"),
        ("az://bucket/run", "gs://, s3:// or hf://"),
        ("s3://bucket/run", "cannot list s3://bucket/run/ in 4 attempts: http://127.0.0.1:"),
    ],
)
def test_a_url_that_leads_nowhere_is_refused(url, words):
    assert words in cli.error("inspect", url)
