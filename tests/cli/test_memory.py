"""Resident memory follows the budget, not the model: at most the budget + 32 MiB + 2 KiB a tensor."""

import pytest

from benchmarks import generate, shapes
from support import cli
from support.zstd_frames import in_zstd_frames


def convert_within(budget, model, source, destination, *flags):
    peak = cli.peak_mib("convert", source, destination, "--memory", f"{budget}MiB", *flags)
    assert peak <= budget + 32 + 2 * len(model.tensors) / 1024
    return peak


@pytest.mark.full
def test_a_2_gb_llama_there_and_back(tmp_path):
    model = shapes.dense("llama", 2048, 8192, 14, 16, vocab_size=32_000)
    source = generate.write_model(tmp_path / "source", model, shards=2)
    convert_within(256, model, source, tmp_path / "maxtext")
    convert_within(256, model, tmp_path / "maxtext", tmp_path / "back")
    assert cli.digests(tmp_path / "back") == cli.digests(source)


def test_large_zstd_frames_in_the_least_budget(tmp_path):
    model = shapes.dense("qwen3", 1024, 6144, 16, 8, vocab_size=8000)  # Stacked tensors of 200 MB.
    source = generate.write_model(tmp_path / "source", model)
    convert_within(64, model, in_zstd_frames(source, tmp_path), tmp_path / "back")
    assert cli.digests(tmp_path / "back") == cli.digests(source)


def test_eight_times_the_shards_keep_to_the_same_budget(tmp_path):
    for shards in (8, 64):
        model = shapes.deepseek3_fp8(
            1024, 1024, 1 + shards // 8, 1, heads=4, experts=64, width=512, vocab=1024
        )
        source = generate.write_model(tmp_path / f"source-{shards}", model, shards)
        output = tmp_path / f"output-{shards}"
        plan = cli.convert(source, output, "--memory", "64MiB", "--dry-run")
        assert 0 < plan["memory_bytes"] <= 64 << 20
        convert_within(64, model, source, output)
        written = sum(file.stat().st_size for file in output.rglob("*"))
        assert plan["bytes"] <= written <= 1.05 * plan["bytes"]


@pytest.mark.full
def test_unscanning_a_1_gb_expert_tensor_in_slices(tmp_path):
    model = shapes.qwen3_moe(layers=3, vocab=1024)
    source = generate.write_model(tmp_path / "source", model)
    frames, output = in_zstd_frames(source, tmp_path), tmp_path / "unscanned"
    flags = ("--to", "maxtext", "--layout", "unscanned", "--overwrite")
    full, half = (convert_within(budget, model, frames, output, *flags) for budget in (128, 64))
    assert half < full
    assert cli.report("diff", output, source)["equal"]


def test_planning_a_671b_model(tmp_path):
    source = generate.write_model(tmp_path / "source", shapes.deepseek3_fp8(), shards=163, sparse=True)
    assert cli.peak_mib("convert", source, tmp_path / "output", "--dry-run") < 300
    assert cli.peak_mib("check", source, "--against", source / "config.json") < 300
    assert len(cli.run("inspect", source).stdout.splitlines()) < 80


def test_inspecting_100_000_tensors(tmp_path):
    source = generate.write_model(tmp_path / "source", shapes.small_tensors(100_000))
    convert_within(64, shapes.small_tensors(100_000), source, tmp_path / "orbax", "--to", "orbax")
    for checkpoint in (source, tmp_path / "orbax"):
        assert cli.peak_mib("inspect", checkpoint) < 32 + 2 * 100_000 / 1024
    assert len(cli.report("inspect", tmp_path / "orbax")["tensors"]) == 100_000
