"""Every file of a checkpoint is bound to the save that wrote it."""

import contextlib
import itertools
import json
import random
import shutil
from types import SimpleNamespace

import google_crc32c
import jax
import numpy as np
import pytest

import tensorferry
from benchmarks import servers
from support import cli, stock_orbax
from support.arrays import FORMS, values
from support.conditions import full
from support.forked import forked
from support.trees import on_host
from support.weights import INDEX, write_weights
from tensorferry import CheckpointManager, DamagedError

SIDECAR = "tensorferry.json"
QUICK_FORMS = ("ocdbt-zarr3-none", "files-zarr2-zstd")


def state_of(number):
    """Two saves have the same shapes and sizes, and two arrays of one save do too."""
    a, b, mu = (np.arange(300, dtype=np.float32) + 1000 * number + 300 * i for i in range(3))
    return dict(a=a, b=b, key=jax.random.key(number), note=f"save {number}", optimizer_state=dict(mu=mu))


def plain(tree):
    note = tree.pop("note")
    return note, jax.tree.map(np.ndarray.tolist, on_host(tree))


def save_step(run, number, form="ocdbt-zarr3-none"):
    ocdbt, zarr, compress = FORMS[form]
    iterator = SimpleNamespace(get_state=lambda: dict(at=number))
    with CheckpointManager(run, item="model_params", ocdbt=ocdbt, zarr=zarr, compress=compress) as manager:
        manager.save(1, state_of(number), iterator=iterator, metadata=dict(tokens=number))
    return run / "1"


saved_step = forked(save_step)


def read_step(run):
    positions = []
    with CheckpointManager(run, item="model_params") as manager:
        tree = manager.restore(1, iterator=SimpleNamespace(get_state=dict, set_state=positions.append))
        return plain(tree), positions, manager.metadata(1)["tokens"]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "commit_success.txt")


def harms(file, twins, rng):
    """Yields the name and the content of each harmed form of a file, or None for its removal."""
    whole = file.read_bytes()
    for at in rng.sample(range(len(whole)), 3):
        yield f"flipped at {at}", whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
    yield "truncated", whole[: rng.randrange(len(whole) - 1)]
    yield "padded", whole + bytes(5)
    yield "removed", None
    for twin in twins:
        if twin.read_bytes() != whole:
            yield f"swapped with {twin}", twin.read_bytes()


@contextlib.contextmanager
def holding(file, content):
    whole = file.read_bytes()
    file.unlink() if content is None else file.write_bytes(content)
    yield
    file.write_bytes(whole)


@forked
def harm_every_file(folder, form):
    step, other = save_step(folder / "run", 1, form), save_step(folder / "other", 2, form)
    right, rng = (plain(state_of(1)), [dict(at=1)], 1), random.Random(0)
    assert read_step(step.parent) == right
    for file, twin in zip(files_in(step), files_in(other), strict=True):
        namesakes = [each for each in files_in(step) if each.name == file.name]
        for harm, content in harms(file, [twin, *namesakes], rng):
            what = f"{file.relative_to(step)} {harm}"
            with holding(file, content):
                if (file, content) == (step / "model_params" / SIDECAR, None):
                    assert read_step(step.parent) == right  # This is how a user accepts an edit.
                    continue
                try:
                    found = read_step(step.parent)
                except DamagedError as error:
                    found = str(error)
                # Manifests of two saves may differ only in their statistics.
                if found == right and file.name == "manifest.ocdbt" and harm.startswith("swapped"):
                    continue
                assert isinstance(found, str), (what, found)
                # Where two files disagree, either may be the one that is named.
                assert file.name in found or harm.startswith("swapped"), (what, found)
                assert not tensorferry.check(step)["ok"], what


@pytest.mark.parametrize("form", [form if form in QUICK_FORMS else full(form) for form in FORMS])
def test_any_harm_to_any_file_of_a_step_is_damage(tmp_path, form):
    harm_every_file(tmp_path, form)


def problems(checkpoint, *flags):
    return "\n".join(each["problem"] for each in cli.report("check", checkpoint, *flags, status=1)["damaged"])


def notes(checkpoint):
    return "\n".join(cli.report("check", checkpoint)["notes"])


def test_the_sidecar_lists_every_file(tmp_path):
    step = saved_step(tmp_path, 1)
    listed = set()
    for sidecar in step.glob(f"*/{SIDECAR}"):
        for name, record in json.loads(sidecar.read_text())["files"].items():
            listed.add(file := (sidecar.parent / name).resolve())
            assert file.stat().st_size == record["size"]
    assert listed == set(files_in(step)) - {step / "model_params" / SIDECAR}


@pytest.mark.parametrize("item", ["optimizer_state", "iter"])
def test_an_item_that_is_lost_or_from_another_save_is_damage(tmp_path, item):
    step, other = saved_step(tmp_path / "run", 1), saved_step(tmp_path / "other", 2)
    shutil.rmtree(step / item)
    assert item in problems(step)
    shutil.copytree(other / item, step / item)
    assert item in problems(step)


def test_an_item_that_was_copied_out_alone_opens_with_a_note(tmp_path):
    step = saved_step(tmp_path / "run", 1)
    for copy in (tmp_path / "weights", tmp_path / "copy/1/items"):
        shutil.copytree(step / "model_params", copy)
        assert "copied out of its step" in notes(copy)
    shutil.copytree(step / "iter", tmp_path / "copy/1/iter")
    assert "_CHECKPOINT_METADATA is missing" in problems(tmp_path / "copy")


def test_a_step_that_has_lost_only_its_metadata_is_damaged(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, dict(w=np.ones(3)), metadata=dict(tokens=9))
    (tmp_path / "1/_CHECKPOINT_METADATA").unlink()
    assert "_CHECKPOINT_METADATA is missing" in problems(tmp_path)


def test_files_that_the_save_did_not_write_are_not_used(tmp_path):
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, dict(key=np.zeros(2, np.uint32)))
    other = saved_step(tmp_path / "other", 2)
    shutil.copytree(other / "iter", tmp_path / "run/1/iter")
    shutil.copytree(other / "model_params/array_metadatas", tmp_path / "run/1/default/array_metadatas")
    with CheckpointManager(tmp_path / "run") as manager:
        assert manager.iterator_states(1) == []
        assert isinstance(manager.restore(1)["key"], np.ndarray)


def test_the_index_of_another_save_does_not_change_a_dtype(tmp_path):
    for dtype in ("int32", "int16"):
        tensorferry.save(tmp_path / dtype, dict(w=np.zeros(0, dtype)))
    sidecar = json.loads((tmp_path / "int32" / SIDECAR).read_text())
    (index,) = (tmp_path / "int16").glob("d/*index")
    for name in ("manifest.ocdbt", f"d/{index.name}"):
        data = (tmp_path / "int16" / name).read_bytes()
        sidecar["files"][name] = dict(size=len(data))
        (tmp_path / "int32" / name).write_bytes(data)
    reseal(tmp_path / "int32" / SIDECAR, sidecar)
    assert "another dtype or shape" in problems(tmp_path / "int32")


def reseal(file, fields):
    fields = {key: value for key, value in fields.items() if key != "crc"}
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    file.write_text(json.dumps(fields | dict(crc=google_crc32c.value(text.encode()))))


def test_a_version_is_believed_only_with_its_checksum(tmp_path):
    tensorferry.save(tmp_path / "item", dict(w=np.ones(3)))
    file = tmp_path / "item" / SIDECAR
    fields = json.loads(file.read_text()) | dict(version=6)
    file.write_text(json.dumps(fields))
    assert "its own checksum" in problems(file.parent)
    reseal(file, fields)
    assert "upgrade tensorferry" in cli.error("check", file.parent)


@pytest.fixture
def model(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "original")
    (folder / "tokenizer_config.json").write_text("{  }")
    return folder


def test_carried_files_are_verified_when_they_are_read(model, tmp_path):
    cli.convert(model, tmp_path / "run")
    carried = tmp_path / "run/0/items/huggingface"
    for name in ("config.json", "tokenizer_config.json"):
        for content in (None, (carried / name).read_bytes().replace(b"  ", b" \t", 1)):
            with holding(carried / name, content):
                assert name in problems(tmp_path / "run")
                assert name in cli.refusal(tmp_path / "run", tmp_path / "hf", "--to", "hf")
    (carried / "tokenizer.model").write_text("added")
    assert "huggingface/tokenizer.model" in notes(tmp_path / "run")


def test_an_export_s_model_files_may_be_edited(model, tmp_path):
    cli.convert(model, tmp_path / "hf", "--to", "hf")
    assert notes(tmp_path / "hf") == ""
    with (tmp_path / "hf/config.json").open("a") as config:
        config.write("\n")
    (tmp_path / "hf/tokenizer_config.json").unlink()
    edited, removed = notes(tmp_path / "hf").splitlines()
    assert edited.startswith("edited")
    assert edited.endswith(": config.json")
    assert removed.startswith("removed")
    assert removed.endswith(": tokenizer_config.json")


def exported(folder, **tensors):
    source = write_weights(folder.with_suffix(".safetensors"), tensors)
    cli.convert(source, folder, "--to", "safetensors")
    return folder / "model.safetensors"


def test_an_export_s_one_file(tmp_path):
    w = values((30, 20), np.float32)
    file = exported(tmp_path / "model", w=w)
    for other in (exported(tmp_path / "a", w=w + 1), exported(tmp_path / "b", w=w[1:])):
        with holding(file, other.read_bytes()):
            assert file.name in problems(file.parent)
    with holding(file, None):
        assert "model.safetensors is missing" in problems(file.parent)
    renamed = file.rename(file.with_name("renamed.safetensors"))
    assert notes(file.parent) == notes(renamed) == ""
    write_weights(renamed, dict(w=w + 1))
    assert "saved the weights anew" in notes(file.parent)


def sharded_export(folder):
    """An export has shards only above 5 GB, so this joins two small ones."""
    folder.mkdir()
    records, weight_map = {}, {}
    for number, name in enumerate("ab", 1):
        file = exported(folder.with_name(f"{folder.name}-{name}"), **{name: values((30, 20), np.float32)})
        weight_map[name] = shard = f"model-0000{number}-of-00002.safetensors"
        records[shard] = json.loads(file.with_name(SIDECAR).read_text())["files"][file.name]
        file.rename(folder / shard)
    size = (folder / INDEX).write_bytes(index := json.dumps(dict(weight_map=weight_map)).encode())
    records[INDEX] = dict(size=size, head_size=size, head_crc=google_crc32c.value(index))
    reseal(folder / SIDECAR, dict(version=2, model={}, files=records))
    return weight_map


def test_an_export_s_shards_and_index(tmp_path):
    model = tmp_path / "model"
    shards = sharded_export(model)
    assert notes(model) == ""
    for file in (model / INDEX, *(model / name for name in shards.values())):
        for harm, content in harms(file, [], random.Random(0)):
            with holding(file, content):
                assert file.name in problems(model), harm
    with holding(model / INDEX, json.dumps(dict(weight_map=dict(a=shards["a"]))).encode()):
        assert INDEX in problems(model)
    write_weights(model / shards["a"], dict(a=np.ones(3)))
    assert shards["a"] in problems(model)
    write_weights(model / shards["b"], dict(b=np.ones(3)))
    (model / INDEX).write_text(json.dumps(dict(weight_map=shards), indent=2))
    assert "saved the weights anew" in notes(model)


@pytest.mark.parametrize(("ocdbt", "ours"), itertools.product((True, False), repeat=2))
def test_a_checkpoint_that_goes_while_it_is_open_is_neither_damaged_nor_mixed(tmp_path, ocdbt, ours):
    for number in (1, 2):
        tree = dict(w=values((2000,), np.float64) + number)
        if ours:
            tensorferry.save(tmp_path / f"save-{number}", tree, ocdbt=ocdbt)
        else:
            stock_orbax.save(tmp_path / f"save-{number}", tree, use_ocdbt=ocdbt)
    item = tmp_path / "save-1"
    if not ours:  # Older releases do not say that they store every chunk.
        fields = json.loads((item / "_METADATA").read_text())
        del fields["store_array_data_equal_to_fill_value"]
        (item / "_METADATA").write_text(json.dumps(fields))
    opened = tensorferry.open(item)
    for source, target in ((item, tmp_path / "old"), (tmp_path / "save-2", item)):
        source.rename(target)
        with pytest.raises(tensorferry.Error, match="while it was being read") as caught:
            np.asarray(opened["w"])
        assert not isinstance(caught.value, DamagedError)


def test_arrays_may_be_linked_folders(tmp_path):
    tree = dict(a=np.arange(3), b=np.arange(4))
    tensorferry.save(tmp_path / "item", tree, ocdbt=False)
    for name in ("a", "b/c"):
        (tmp_path / "item" / name).rename(far := tmp_path / name.replace("/", "-"))
        (tmp_path / "item" / name).symlink_to(far)
    (tmp_path / "a/cycle").symlink_to(".")
    np.testing.assert_equal(tensorferry.restore(tmp_path / "item"), tree)


def test_json_that_ends_in_zeros_is_damaged(tmp_path):
    item = stock_orbax.save(tmp_path / "item", dict(w=np.ones(3)))
    with (item / "_CHECKPOINT_METADATA").open("ab") as file:
        file.write(bytes(5))
    assert "NUL" in problems(item)


def test_no_single_garbled_answer_is_taken_for_damage(s3, model, monkeypatch):
    cli.convert(model, s3 / "run")
    relay, downloads, garbled = servers.Forwarder.relay, [], None

    def garble(self, answer, cut):
        if self.command != "GET" or "/run/0/" not in self.path.partition("?")[0]:
            return relay(self, answer, cut)
        body = bytearray(answer.read())
        if len(downloads) == garbled:
            body[len(body) // 2] ^= 1
        downloads.append(self.path)
        return self.reply(
            answer.status, bytes(body), {name.title(): text for name, text in answer.getheaders()}
        )

    monkeypatch.setattr(servers.Forwarder, "relay", garble)
    cli.run("check", s3 / "run")
    assert len(downloads) > 6
    for garbled in range(len(downloads)):  # noqa: B007
        downloads.clear()
        cli.run("check", s3 / "run")
