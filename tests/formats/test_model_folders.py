"""Model folders and paths as users have them: whole, half downloaded, or made to mislead."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors

from support import cli, crafted, stock_orbax
from support.crafted import entry
from support.weights import (
    INDEX,
    assert_same_weights,
    digests,
    edited,
    read_config,
    read_weights,
    write_weights,
)

SHARD = "model-00002-of-00003.safetensors"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4976698672\n"


@pytest.fixture
def sharded(tiny, tmp_path):
    return edited(tiny("qwen3"), tmp_path / "sharded", shards=3)


def edit_index(model, change):
    index = json.loads((model / INDEX).read_text())
    change(index["weight_map"])
    (model / INDEX).write_text(json.dumps(index))


def test_shards_need_no_header_metadata_and_exports_declare_pytorch(sharded, tmp_path):
    write_weights(sharded / SHARD, read_weights(sharded / SHARD), metadata=None)
    cli.convert(sharded, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", sharded)
    for file in (tmp_path / "back").glob("*.safetensors"):
        assert safetensors.safe_open(file, "numpy").metadata()["format"] == "pt"


def test_a_folder_of_links_as_in_the_hub_s_cache(sharded, tiny, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in sharded.iterdir():
        (snapshot / file.name).symlink_to(f"../sharded/{file.name}")
    cli.convert(snapshot, tmp_path / "maxtext")
    shutil.rmtree(sharded)
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", tiny("qwen3"))


def test_the_index_decides_which_files_are_shards(sharded, tiny):
    write_weights(sharded / "consolidated.safetensors", {"tok_embeddings.weight": np.zeros(3)})
    assert cli.digests(sharded) == digests(read_weights(tiny("qwen3")))


@pytest.mark.parametrize("path", ["run", "run/", "./run/0", "run/0/", "run/0/items", "run/0/items/"])
def test_run_step_and_item_paths_resolve(tiny, tmp_path, path):
    cli.convert(tiny("qwen3"), tmp_path / "run")
    report = cli.report("inspect", path, cwd=tmp_path)
    assert (report["step"], report["item"]) == (0, "items")
    assert "run/0/items" in cli.run("inspect", path, cwd=tmp_path).stdout


def test_an_ambiguous_step_lists_its_items(tmp_path):
    for size, item in enumerate(("teacher", "student"), 1):
        stock_orbax.save(tmp_path / "5" / item, dict(w=np.ones(size)))
    message = cli.error("inspect", tmp_path)
    assert all(word in message for word in ("teacher", "student", "--item"))
    assert cli.digests(tmp_path, "--item", "student") == digests(dict(w=np.ones(2)))


@pytest.mark.parametrize(
    ("harm", "diagnosis"),
    [
        pytest.param(lambda file: file.write_text(LFS_POINTER), "LFS", id="lfs-pointer"),
        pytest.param(lambda file: file.write_text(""), "empty", id="empty"),
        pytest.param(lambda file: os.truncate(file, 20_000), "20000", id="truncated"),
        pytest.param(os.remove, "missing", id="absent"),
    ],
)
def test_a_bad_shard_has_its_own_diagnosis(sharded, tmp_path, harm, diagnosis):
    harm(sharded / SHARD)
    message = cli.refusal(sharded, tmp_path / "output")
    assert SHARD in message
    assert diagnosis in message.replace(str(sharded), "").replace(",", "")
    assert cli.peak_mib("inspect", sharded, status=2) < 32


def test_an_index_that_promises_a_tensor_in_vain(sharded):
    edit_index(sharded, lambda where: where.update({"model.ghost.weight": SHARD}))
    assert "model.ghost.weight" in cli.report("inspect", sharded)["notes"][0]


def test_escape_sequences_in_names_never_reach_the_terminal(tiny, tmp_path):
    name = "evil\x1b[2J\x07\r\x9b31m"
    model = edited(tiny("qwen3"), tmp_path / "hf", lambda weights: weights.update({name: np.full(2, np.nan)}))
    for args in (["inspect"], ["check"], ["diff", tiny("qwen3")], ["convert", tmp_path / "output"]):
        done = cli.run(args[0], model, *args[1:], status=None)
        assert "evil" in done.stdout + done.stderr, args
        assert not set("\x1b\x07\x9b") & set(done.stdout + done.stderr), args
    assert name in cli.digests(model)


@pytest.mark.parametrize(
    "header",
    [
        pytest.param(b"{not json", id="not-json"),
        pytest.param(b"[" * 100_000, id="deeply-nested"),
        pytest.param(dict(w=entry([4], 0, 16, "F33")), id="unknown-dtype"),
        pytest.param(dict(w=entry([5], 0, 16)), id="wrong-size"),
        pytest.param(dict(w=entry([-2, -2], 0, 16)), id="negative-shape"),
        pytest.param(dict(w=entry([(1 << 62) + 1, 4], 0, 16)), id="overflowing-shape"),
        pytest.param(dict(a=entry([3], 0, 12), b=entry([2], 8, 16)), id="overlap"),
        pytest.param(dict(w=entry([1 << 40], 0, 1 << 42)), id="past-the-end"),
    ],
)
def test_a_malformed_header_is_refused_in_little_memory(tmp_path, header):
    file = tmp_path / "bad.safetensors"
    file.write_bytes(crafted.safetensors(header, bytes(16)))
    assert "bad.safetensors" in cli.error("inspect", file)
    assert cli.peak_mib("inspect", file, "--digest", status=2) < 32


def test_scalars_and_empty_tensors_in_one_file(tmp_path):
    weights = dict(scalar=np.array(2.5), empty=np.zeros((0, 3), np.float32), flags=np.array([True, False]))
    cli.convert(
        write_weights(tmp_path / "a.safetensors", weights), tmp_path / "b.safetensors", "--to", "safetensors"
    )
    assert digests(read_weights(tmp_path / "b.safetensors")) == digests(weights)


def test_an_adapter_beside_a_model_is_named_and_its_config_is_not_carried(sharded, tmp_path):
    (sharded / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    write_weights(sharded / "adapter_model.safetensors", {"q_proj.lora_A.weight": np.ones((2, 48))})
    assert any("not merged" in note for note in cli.convert(sharded, tmp_path / "maxtext")["notes"])
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert list((tmp_path / "back").glob("adapter*")) == []


def test_what_is_no_whole_model_is_told_from_a_model_without_a_config(sharded, tmp_path):
    assert f"give the folder {sharded}," in cli.refusal(sharded / SHARD, tmp_path / "output")

    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text('{"peft_type": "LORA"}')
    write_weights(tmp_path / "lora/adapter_model.safetensors", {"q_proj.lora_A.weight": np.ones((2, 48))})
    assert "PEFT adapter" in cli.refusal(tmp_path / "lora", tmp_path / "output")

    stock_orbax.save(tmp_path / "counter", dict(step=np.array(3)))
    assert "no model's weights" in cli.refusal(tmp_path / "counter", tmp_path / "output")


def test_a_model_in_the_hub_s_cache_is_its_main_snapshot(tiny, tmp_path):
    model = tmp_path / "hub/models--org--name"
    shutil.copytree(tiny("llama2"), model / "snapshots/0ld")
    shutil.copytree(tiny("qwen3"), model / "snapshots/abc")
    (model / "refs").mkdir()
    (model / "refs/main").write_text("abc")
    assert cli.digests(model) == cli.digests(tiny("qwen3"))
    fix = cli.report("check", model, "--against", model, "--layout", "scanned", status=1, cwd=tmp_path)["fix"]
    assert fix.split()[3] == "abc-scanned"


def test_a_hub_name_without_its_scheme_gets_a_hint(tmp_path):
    assert "hf://Qwen/Qwen3-4B" in cli.error("inspect", "Qwen/Qwen3-4B", cwd=tmp_path)
    (tmp_path / "Qwen").mkdir()
    assert "hf://" not in cli.error("inspect", "Qwen/Qwen3-4B", cwd=tmp_path)


def test_a_config_with_python_s_infinity_comes_back(tiny, tmp_path):
    limits = [0.0, float("inf"), "NaN", -float("inf")]
    model = edited(tiny("qwen3"), tmp_path / "hf", time_step_limit=limits)
    cli.convert(model, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--dtype", "float16")  # which rewrites the config
    config = read_config(tmp_path / "back")
    assert (config["time_step_limit"], config["torch_dtype"]) == (limits, "float16")
