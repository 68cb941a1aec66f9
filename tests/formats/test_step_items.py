"""A conversion keeps the rest of a step, or names it."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import orbax.checkpoint as ocp
import pytest

import tensorferry
from support import cli, crafted, rewrite
from support.arrays import form_flags, values
from support.forked import forked
from support.saves import contents
from support.weights import nest
from tensorferry import CheckpointManager

STATE = dict(w=values((30, 20), np.float32), optimizer_state=dict(mu=values((20, 30), np.float32)))
ITERATOR = SimpleNamespace(get_state=lambda: dict(at=12345))


@pytest.fixture
def run(tmp_path):
    with CheckpointManager(tmp_path / "run", item="model_params") as manager:
        manager.save(7, STATE, iterator=ITERATOR, metadata=dict(tokens=99, best=float("inf")))
    return tmp_path / "run"


def left_out(*arguments):
    return {each["name"] for each in cli.convert(*arguments)["left_out"]}


@pytest.mark.parametrize("form", ["ocdbt-zarr3-zstd", "files-zarr2-none"])
def test_a_run_resumes_from_the_copy_of_its_step(run, tmp_path, form):
    arguments = (run, tmp_path / "copy/7", "--to", "orbax", *form_flags(form))
    assert left_out(*arguments) == set()
    assert cli.report("check", tmp_path / "copy")["tensors"] == 2
    with CheckpointManager(tmp_path / "copy") as manager:
        np.testing.assert_equal(manager.restore(), STATE)
        assert manager.metadata(7) == dict(tokens=99, best=float("inf"))
        assert manager.iterator_states(7) == [dict(at=12345)]
    assert "already holds" in cli.convert(*arguments, "--resume")["notes"][-1]


@forked
def save_with_stock(run):
    with ocp.CheckpointManager(run) as manager:
        items = dict(
            state=ocp.args.StandardSave(dict(w=STATE["w"])),
            ema=ocp.args.PyTreeSave(STATE["optimizer_state"]),
            config=ocp.args.JsonSave(dict(rate=0.1)),
            count=ocp.args.ArraySave(np.arange(3)),
        )
        manager.save(3, args=ocp.args.Composite(**items), custom_metadata=dict(tokens=5))


@forked
def restore_with_stock(run):
    with ocp.CheckpointManager(run) as manager:
        return dict(manager.restore(3)), manager.metadata(3).custom_metadata


def test_stock_orbax_restores_every_item_of_the_copy(tmp_path):
    save_with_stock(tmp_path / "run")
    assert left_out(tmp_path / "run", tmp_path / "copy/3", "--to", "orbax", "--compress", "planes") == set()
    np.testing.assert_equal(restore_with_stock(tmp_path / "copy"), restore_with_stock(tmp_path / "run"))
    (tmp_path / "copy/3/config/metadata").write_text('{"rate": 0.3}')
    assert "config/metadata" in cli.report("check", tmp_path / "copy", status=1)["damaged"][0]["problem"]


def test_every_tree_gets_the_layout_and_the_dtype(tiny, tmp_path):
    weights = nest(rewrite.leaves(rewrite.imported(tiny("qwen3"), tmp_path / "model")))["params"]["params"]
    with CheckpointManager(tmp_path / "run", item="model_params") as manager:
        manager.save(1, weights | dict(optimizer_state=dict(mu=weights)))
        assert manager.metadata(1) == dict(scan_layers=True)
    flags = ("--to", "orbax", "--layout", "unscanned", "--dtype", "float16")
    cli.convert(tmp_path / "run", tmp_path / "copy/1", *flags)
    model, optimizer = (
        cli.digests(tmp_path / "copy/1" / item) for item in ("model_params", "optimizer_state")
    )
    assert optimizer == {f"mu/{name}": digest for name, digest in model.items()}
    assert any("layers_1" in name and digest[0] == "float16" for name, digest in model.items())
    assert CheckpointManager(tmp_path / "copy").metadata(1) == dict(scan_layers=False)


def test_one_chosen_tree_is_one_folder_with_the_metadata(run, tmp_path):
    for name, source in dict(a=[run, "--item", "model_params"], b=[run / "7/model_params"]).items():
        assert left_out(source[0], tmp_path / name, "--to", "orbax", *source[1:]) == {
            "iter",
            "optimizer_state",
        }
        np.testing.assert_equal(tensorferry.restore(tmp_path / name), dict(w=STATE["w"]))
        assert (
            json.loads((tmp_path / name / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]["tokens"]
            == 99
        )


def test_another_format_names_what_it_drops(run, tmp_path):
    names = {"iter", "optimizer_state", "custom_metadata/tokens", "custom_metadata/best"}
    assert left_out(run, tmp_path / "out", "--to", "safetensors") == names


def test_a_link_out_of_the_step_is_not_copied(tmp_path):
    save_with_stock(tmp_path / "run")
    (tmp_path / "private").write_text("secret")
    (tmp_path / "run/3/config/link").symlink_to(tmp_path / "private")
    assert left_out(tmp_path / "run", tmp_path / "copy/3", "--to", "orbax") == {"config/link"}
    assert not (tmp_path / "copy/3/config/link").exists()


def test_the_copy_of_a_local_step_belongs_to_no_run(tmp_path):
    with CheckpointManager(tmp_path / "run", local_directory=tmp_path / "local") as manager:
        manager.save(1, STATE, iterator=ITERATOR)
    cli.convert(tmp_path / "local/1", tmp_path / "copy/1", "--to", "orbax")
    local, copy = (
        json.loads((tmp_path / name / "1/default/tensorferry.json").read_text())["model"]
        for name in ("local", "copy")
    )
    assert local.keys() - copy.keys() == {"run_folder", "is_due", "retention", "save_id"}


def test_a_folder_that_the_step_does_not_declare_is_not_copied(tmp_path):
    save_with_stock(tmp_path / "run")
    (step,) = (tmp_path / "run").iterdir()
    crafted.write(step, {"eval/metrics": b"1", "eval/.env": b"secret", "metrics/metrics": b"{}"})
    crafted.write(step, {"metrics/patients.csv": b"secret", "../config.json": dict(api_key="secret")})
    for _ in range(2):
        cli.convert(step, tmp_path / "copy", "--to", "orbax", "--overwrite")
    assert not [name for name, content in contents(tmp_path / "copy").items() if b"secret" in content]
    assert (tmp_path / "copy/metrics/metrics").is_file()


def test_the_weights_can_be_chosen_after_the_optimizer_was_deleted(run):
    shutil.rmtree(run / "7/optimizer_state")
    assert cli.report("check", run, status=1)["damaged"]
    assert "lost its item optimizer_state" in cli.report("check", run, "--item", "model_params")["notes"][0]
    np.testing.assert_equal(tensorferry.restore(run / "7/model_params"), dict(w=STATE["w"]))
