"""A conversion that was stopped goes on from its journal."""

import os
import random
import re
import shutil
import signal
import time

import pytest

from benchmarks import generate, shapes
from support import cli, stock_orbax
from support.conditions import assert_mentions, files
from support.preempted import JOURNAL, converting, journal_of, resumed_share, stopped
from support.weights import adapter_of, digests, edited, flatten, read_weights

FORMS = {
    "maxtext": ("out",),
    "planes": ("out", "--compress", "planes"),
    "files": ("out", "--to", "orbax", "--zarr", 2, "--no-ocdbt", "--compress", "zstd"),
    "rounded": ("out", "--to", "safetensors", "--dtype", "float16"),
    "one-file": ("out.safetensors",),
}


def unbroken(midsize, folder, form):
    name, *flags = FORMS[form]
    return cli.convert(midsize, folder / f"unbroken-{name}", *flags), folder / f"unbroken-{name}"


@pytest.mark.parametrize("form", FORMS)
def test_a_killed_conversion_goes_on(midsize, tmp_path, form):
    name, *flags = FORMS[form]
    output = tmp_path / name
    stopped(midsize, output, *flags)
    cli.error("inspect", output)
    report = cli.convert(midsize, output, *flags, "--resume", "--memory", "64MiB")
    assert 0 < resumed_share(report) < 1
    assert not list(tmp_path.rglob("*orbax-checkpoint-tmp*"))

    wanted, whole = unbroken(midsize, tmp_path, form)
    assert report["rounded"] == wanted["rounded"]
    assert bool(report["rounded"]) == (form == "rounded")
    assert cli.report("diff", whole, output)["equal"]
    if form == "planes":
        assert digests(flatten(stock_orbax.restore(output / "0/items"))) == cli.digests(whole)
    if form == "rounded":
        assert {path: (output / path).read_bytes() for path in files(output)} == {
            path: (whole / path).read_bytes() for path in files(whole)
        }


@pytest.mark.parametrize("to", [pytest.param("maxtext", marks=pytest.mark.full), "safetensors"])
def test_a_killed_conversion_goes_on_in_a_bucket(bucket, midsize, tmp_path, to):
    def is_midway():
        return any(
            JOURNAL in each.path and re.search(r"(/|%2F)2($|[?&])", each.path)
            for each in bucket.proxy.requests
        )

    flags = ("--to", to, "--memory", "32MiB")
    bucket.proxy.delay = 0.05
    stopped(midsize, bucket / "out", *flags, until=is_midway)
    bucket.proxy.delay = 0
    cli.error("inspect", bucket / "out")
    assert 0 < resumed_share(cli.convert(midsize, bucket / "out", *flags, "--resume")) < 1
    assert cli.report("diff", midsize, bucket.download("out", tmp_path / "copy"))["equal"]
    assert not list(tmp_path.rglob("*orbax-checkpoint-tmp*"))


@pytest.mark.full
def test_the_file_to_replace_is_not_taken_for_one_whose_upload_is_lost(s3, midsize, tmp_path):
    output, flags = s3 / "out.safetensors", ("--memory", "32MiB", "--overwrite")
    cli.convert(midsize, output)
    other = edited(midsize, tmp_path / "other", lambda arrays: arrays[min(arrays)].fill(1))
    s3.proxy.requests.clear()
    s3.proxy.delay = 0.05
    stopped(
        other, output, *flags, until=lambda: any(f"{JOURNAL}/2" in each.path for each in s3.proxy.requests)
    )
    s3.proxy.delay = 0
    s3.proxy.fault = lambda request: 403 if "uploads=" in request.path else None
    assert "s3:ListBucketMultipartUploads" in cli.error("convert", other, output, *flags, "--resume")
    none = (200, b"<ListMultipartUploadsResult/>", {})
    s3.proxy.fault = lambda request: none if request.method == "GET" and "uploads=" in request.path else None
    assert "start again, without --resume" in cli.error("convert", other, output, *flags, "--resume")
    assert cli.report("diff", midsize, output)["equal"]
    # Writing a whole file takes neither permission to list.
    s3.proxy.fault = lambda request: 403 if request.method == "GET" and "upload" in request.path else None
    cli.convert(other, output, *flags)
    assert cli.report("diff", other, output)["equal"]


def test_with_nothing_to_resume_it_starts(tiny, tmp_path):
    report = cli.convert(tiny("qwen3"), tmp_path / "out", "--to", "safetensors", "--resume")
    assert not [note for note in report["notes"] if "resumed" in note]
    assert digests(read_weights(tmp_path / "out")) == digests(read_weights(tiny("qwen3")))


@pytest.mark.parametrize("form", FORMS)
def test_a_conversion_that_got_as_far_as_its_commit_is_left_alone(tiny, tmp_path, form):
    name, *flags = FORMS[form]
    source, output = tiny("qwen3"), tmp_path / name
    cli.convert(source, output, *flags)
    written = output.stat().st_ino
    assert_mentions(cli.convert(source, output, *flags, "--resume")["notes"], "already holds")

    def change(weights):
        weights["model.norm.weight"][3] += 1

    others = [edited(source, tmp_path / "values", change)]
    others += [edited(source, tmp_path / "config", rms_norm_eps=0.5)] * (form != "one-file")
    for other in others:
        assert "--overwrite" in cli.refusal(other, output, *flags, "--resume")
    assert output.stat().st_ino == written


def test_other_flags_or_a_changed_source_are_refused_and_nothing_is_lost(midsize, tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    shutil.copytree(midsize, source)
    stopped(source, output)
    left = files(tmp_path)

    def refusal(*flags, source=source):
        message = cli.error("convert", source, output, "--resume", *flags)
        assert files(tmp_path) == left
        return message

    assert_mentions(refusal("--dtype", "float32"), "cannot resume", "--dtype was not given and is float32")
    assert_mentions(refusal("--compress", "zstd"), "--compress was none and is zstd", "leave out --resume")
    assert_mentions(refusal("--layout", "unscanned"), "--layout was scanned")
    assert_mentions(refusal(source=midsize), "the source was", str(midsize))
    config = (source / "config.json").read_text()
    (source / "config.json").write_text(config.replace("1e-06", "1e-05"))
    assert_mentions(refusal(), "the config")
    (source / "config.json").write_text(config)
    with max(source.glob("*.safetensors")).open("r+b") as shard:
        shard.seek(-2, os.SEEK_END)
        shard.write(b"\0\0")
    assert_mentions(refusal(), "the source's files")

    cli.convert(source, output)
    assert cli.report("diff", source, output)["equal"]


def test_a_torn_page_is_done_again_and_a_lost_file_is_named(midsize, tmp_path):
    output = tmp_path / "out"
    stopped(midsize, output)
    data = journal_of(output).parent / "out/0/items/d"
    data.rename(tmp_path / "aside")
    assert_mentions(cli.error("convert", midsize, output, "--resume"), "cannot resume", "-000000 is missing")
    (tmp_path / "aside").rename(journal_of(output).parent / "out/0/items/d")

    page = journal_of(output) / "1"
    page.write_bytes(page.read_bytes().replace(b'"number":1', b'"number":2')[:-1] + b" ")
    cli.convert(midsize, output, "--resume")
    assert cli.report("diff", midsize, output)["equal"]


@pytest.mark.parametrize("by", [signal.SIGTERM, signal.SIGINT], ids=["term", "ctrl-c"])
def test_a_stop_keeps_the_work_of_a_run_with_the_flag(midsize, tmp_path, by):
    assert_mentions(
        stopped(midsize, tmp_path / "out", "--resume", by=by), "interrupted", "kept in", "--resume"
    )
    assert resumed_share(cli.convert(midsize, tmp_path / "out", "--resume")) > 0
    assert cli.report("diff", midsize, tmp_path / "out")["equal"]


@pytest.mark.full
def test_a_preemption_keeps_much_work_without_the_flag(tmp_path):
    shape = shapes.dense("qwen3", 2048, 8192, 16, 16, vocab_size=8000)
    source, output = generate.write_model(tmp_path / "source", shape, sparse=True), tmp_path / "out"

    def is_much():
        text = "".join(page.read_text() for page in journal_of(output).glob("*"))
        return sum(map(int, re.findall(r'"length":(\d+)', text))) > 1.1 * 2**30

    assert "kept in" in stopped(source, output, by=signal.SIGTERM, until=is_much)
    assert resumed_share(cli.convert(source, output, "--resume")) > 0.5


def test_a_resumed_overwrite_keeps_the_old_output_until_it_is_done(midsize, tiny, tmp_path):
    output = tmp_path / "out"
    old = cli.imported(tiny("qwen3"), output)
    stopped(midsize, output, "--overwrite")
    assert "--overwrite" in cli.error("convert", midsize, output, "--resume")
    assert cli.digests(output) == old
    assert resumed_share(cli.convert(midsize, output, "--resume", "--overwrite")) > 0
    assert cli.report("diff", midsize, output)["equal"]


@pytest.mark.full
@pytest.mark.parametrize("form", FORMS)
def test_fifty_conversions_killed_at_random(midsize, tmp_path, form):
    name, *flags = FORMS[form]
    report, whole = unbroken(midsize, tmp_path, form)
    wanted, rng, went_on = cli.digests(whole), random.Random(0), 0
    for _ in range(50 // len(FORMS)):
        (tmp_path / "try").mkdir()
        output = tmp_path / "try" / name
        for attempt in range(rng.randint(1, 3)):
            words = (midsize, output, *flags, *["--resume"] * (attempt > 0))
            if attempt == 0 and rng.random() < 0.7:
                stopped(*words)
            else:
                with converting(*words, "--threads", 1):
                    time.sleep(rng.uniform(0, report["seconds"]))
        last = cli.convert(midsize, output, *flags, "--resume")
        assert cli.digests(output) == wanted
        went_on += any(note.startswith("resumed") for note in last["notes"])
        shutil.rmtree(tmp_path / "try")
    assert went_on > 0


def test_a_merge_does_not_go_on_with_other_factors_or_another_alpha(midsize, tmp_path):
    modules = [f"model.layers.0.mlp.{name}" for name in ("up_proj", "down_proj")]
    adapter = adapter_of(midsize, tmp_path / "adapter", modules)
    words = (midsize, tmp_path / "out", "--to", "hf", "--adapter", adapter / "adapter_model.safetensors")
    stopped(*words)
    message = cli.error("convert", *words, "--resume", "--drop", "up_proj.lora_*")
    assert_mentions(message, "--drop was not given and is up_proj.lora_*")

    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 16'))
    assert_mentions(cli.error("convert", *words, "--resume"), "the adapter's files")
