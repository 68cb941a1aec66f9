"""A scheme's codes and scales are the same in a bucket, after a stop, and in little memory."""

import re

import pytest

from support import cli, stock_compressor
from support.conditions import files
from support.preempted import JOURNAL, resumed_share, stopped
from support.weights import assert_same_weights, edited

NVFP4 = ("--scheme", "NVFP4A16")


def contents(folder):
    return {path: (folder / path).read_bytes() for path in files(folder)}


@pytest.fixture(scope="module")
def unbroken(midsize, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "out"
    return cli.convert(midsize, folder, *NVFP4), folder


def test_a_killed_conversion_goes_on(midsize, unbroken, tmp_path):
    output, (wanted, whole) = tmp_path / "out", unbroken
    stopped(midsize, output, *NVFP4)
    assert "--scheme was NVFP4A16" in cli.error("convert", midsize, output, "--scheme", "W4A16", "--resume")
    report = cli.convert(midsize, output, *NVFP4, "--resume")
    assert 0 < resumed_share(report) < 1
    assert report["largest_errors"] == wanted["largest_errors"]
    assert contents(output) == contents(whole)


def test_a_finished_output_is_told_from_another(tiny, tmp_path):
    model, output = tiny("qwen3", head_dim=16), tmp_path / "out"
    cli.convert(model, output, *NVFP4)
    assert "already holds" in cli.convert(model, output, *NVFP4, "--resume")["notes"][-1]
    name = "model.layers.2.mlp.up_proj.weight"
    other = edited(model, tmp_path / "other", lambda weights: weights[name].put(5, 0.3))
    assert "--overwrite" in cli.error("convert", other, output, *NVFP4, "--resume")


@pytest.mark.full
def test_a_killed_conversion_goes_on_in_a_bucket(bucket, midsize, unbroken, tmp_path):
    def is_midway():
        return any(re.search(rf"{JOURNAL}(/|%2F)2($|[?&])", each.path) for each in bucket.proxy.requests)

    bucket.proxy.delay = 0.05
    stopped(midsize, bucket / "out", *NVFP4, "--memory", "32MiB", until=is_midway)
    bucket.proxy.delay = 0
    assert 0 < resumed_share(cli.convert(midsize, bucket / "out", *NVFP4, "--resume")) < 1
    assert contents(bucket.download("out", tmp_path / "copy")) == contents(unbroken[1])


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4A16"])
def test_a_model_smaller_than_a_part_goes_to_a_bucket_and_is_read_there(s3, tiny, tmp_path, scheme):
    model = (
        tiny("qwen3", head_dim=16) if "FP4" in scheme else tiny("qwen3", hidden_size=45, intermediate_size=7)
    )
    for output in (s3 / "out", tmp_path / "local"):
        cli.convert(model, output, "--scheme", scheme)
    assert contents(s3.download("out", tmp_path / "copy")) == contents(tmp_path / "local")
    assert cli.imported(s3 / "out", tmp_path / "a") == cli.imported(tmp_path / "local", tmp_path / "b")


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "NVFP4A16"])
def test_many_bands_of_a_scanned_checkpoint_in_little_memory(midsize, tmp_path, scheme):
    cli.convert(midsize, tmp_path / "maxtext")
    flags = ("--scheme", scheme, "--memory", "32MiB")
    assert cli.peak_mib("convert", tmp_path / "maxtext", tmp_path / "ours", *flags) < 32 + 32
    cli.convert(midsize, tmp_path / "direct", "--scheme", scheme)
    assert cli.digests(tmp_path / "ours") == cli.digests(tmp_path / "direct")
    assert cli.report("diff", tmp_path / "ours", tmp_path / "direct")["equal"]


@pytest.mark.full
def test_many_bands_are_the_peer_s(midsize, unbroken, tmp_path):
    assert_same_weights(unbroken[1], stock_compressor.quantize(midsize, tmp_path / "theirs", "NVFP4A16"))
    cli.convert(unbroken[1], tmp_path / "plain", "--to", "hf", "--dtype", "bfloat16")
    assert_same_weights(tmp_path / "plain", stock_compressor.dequantize(unbroken[1], tmp_path / "twin"))
