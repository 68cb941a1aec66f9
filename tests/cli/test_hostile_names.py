"""A name in a checkpoint leads nowhere outside its folder, and reaches a terminal only escaped."""

import json

import google_crc32c
import numpy as np
import pytest

from support import cli, crafted
from support.crafted import entry, leaf_node, ocdbt_item, tree, zarray
from support.weights import INDEX, digests, write_weights

ONE = {"w": entry([1], 0, 4)}
each_way_out = pytest.mark.parametrize("way_out", ["../out", "a/../../out", "{folder}/out", "out\0"])


def sidecar(**content):
    content = dict(version=1, model={}, files={}) | content
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return content | dict(crc=google_crc32c.value(text.encode()))


@each_way_out
@pytest.mark.parametrize("kind", ["shard", "array", "node", "value"])
def test_a_name_is_not_read_outside(tmp_path, kind, way_out):
    """What lies outside is sound, so that following the name would succeed."""
    name, metadata = way_out.format(folder=tmp_path), json.dumps(zarray([0], [1])).encode()
    node = leaf_node([b"w/.zarray"], name.encode() if kind == "value" else b"m", len(metadata))
    inside, outside = {
        "shard": ({INDEX: dict(weight_map=dict(w=name))}, {"out": crafted.safetensors(ONE, b"data")}),
        "array": ({"_METADATA": tree([name])}, {"out/.zarray": metadata}),
        "node": (ocdbt_item(node, file=name.encode()) | dict(m=metadata), {"out": node}),
        "value": (ocdbt_item(node), {"out": metadata}),
    }[kind]
    crafted.write(tmp_path, outside)
    assert "would lead outside" in cli.error("inspect", crafted.write(tmp_path / "in", inside | {"a/x": 0}))


@each_way_out
@pytest.mark.parametrize("flags", [[], ["--no-ocdbt"]], ids=["ocdbt", "files"])
def test_a_tensor_s_name_is_not_written_outside(tmp_path, flags, way_out):
    # Keys are joined with dots in a stored name, and only an Orbax key can hold a slash.
    name = way_out.format(folder=tmp_path).encode()
    array = b"\xc7\x0b\x01\x93\x91\x01\xa4int8\xc4\x01x"
    source = crafted.write(tmp_path / "in", {"checkpoint": b"\x81\xd9%c%b%b" % (len(name), name, array)})
    assert "cannot be the name" in cli.refusal(source, tmp_path / "output", "--to", "orbax", *flags)


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{folder}/out"])
def test_the_slashes_of_a_safetensors_name_make_no_folders(tmp_path, name):
    weights = {name.format(folder=tmp_path): np.ones(3)}
    source = write_weights(tmp_path / "source.safetensors", weights)
    cli.convert(source, tmp_path / "output", "--to", "orbax", "--no-ocdbt")
    assert {path.name for path in tmp_path.iterdir()} == {"source.safetensors", "output"}
    assert cli.digests(tmp_path / "output") == digests(weights)


@pytest.mark.parametrize("way_out", ["../../out", "a/../../out", "{folder}/out", "out\0"])
def test_the_entries_of_a_sidecar_lead_no_further_than_its_step(tmp_path, way_out):
    files = {"tensorferry.json": sidecar(files={way_out.format(folder=tmp_path): dict(size=1)})}
    for name, content in {
        "model.safetensors": crafted.safetensors(ONE, b"data"),
        "_METADATA": tree(),
    }.items():
        folder = crafted.write(tmp_path / f"with{name}", files | {name: content})
        assert "would lead outside" in cli.error("inspect", folder)


EVIL = "evil\x1b[2J\x07\r\x9b31m\u202e"
BEARERS = {
    "shard": {INDEX: dict(weight_map=dict(w=EVIL))},
    "indexed-tensor": {INDEX: dict(weight_map={EVIL: "a"}), "a": crafted.safetensors(ONE, b"data")},
    "other-file": {
        name: crafted.safetensors(ONE, b"data") for name in ("model.safetensors", EVIL + ".safetensors")
    },
    "dtype": {"model.safetensors": crafted.safetensors(dict(w=entry([0], 0, 0, EVIL)))},
    "key": {"_METADATA": tree([EVIL]), EVIL + "/.zarray": zarray([1])},
    "lost-array": {"_METADATA": tree([EVIL])},
    "leaf-type": {"_METADATA": tree(["w"], kind=EVIL)},
    "string": {"_METADATA": tree([EVIL], kind="string"), "_strings.json": {EVIL: EVIL}},
    "codec": {"_METADATA": tree(["w"]), "w/.zarray": zarray([1], compressor=dict(id=EVIL))},
    "data-file": ocdbt_item(leaf_node([b"w/.zarray"], EVIL.encode() + b"\xff")),
    "step-and-item": {f"{EVIL}_1/{EVIL}/_METADATA": tree(["w"], kind="None")},
    "model-type": {
        "model.safetensors": crafted.safetensors(ONE, b"data"),
        "config.json": dict(model_type=EVIL),
    },
    "carried-recipe": {
        "model.safetensors": crafted.safetensors(ONE, b"data"),
        "config.json": dict(model_type="llama"),
        "tensorferry.json": sidecar(model=dict(family=EVIL, recipe=json.dumps({"version": 1, EVIL: 1}))),
    },
}


@pytest.mark.parametrize("bearer", BEARERS)
def test_a_name_reaches_the_terminal_escaped(tmp_path, bearer):
    source = crafted.write(tmp_path / "in", BEARERS[bearer])
    said = ""
    for args in (
        ["inspect"],
        ["inspect", "--json"],
        ["check"],
        ["diff", source],
        ["convert", tmp_path / "a"],
        ["convert", tmp_path / "b", "--to", "safetensors"],
    ):
        done = cli.run(args[0], source, *args[1:], status=None)
        assert done.returncode in (0, 1, 2)
        said += done.stdout + done.stderr
    assert "evil" in said
    assert not set("\x1b\x07\x9b\u202e") & set(said)
