"""Input past a limit of docs/limits.md is refused by that limit, in a small address space."""

import json

import pytest
import zstandard

from support import cli, crafted
from support.crafted import (
    NODE_MAGIC,
    entry,
    interior_node,
    leaf_node,
    ocdbt_item,
    sealed,
    tree,
    varints,
    zarray,
)

MIB, GIB = 1 << 20, 1 << 30
DEEP = b"[" * 200_000 + b"]" * 200_000
EMPTY = entry([0], 0, 0)
INDEX = "model.safetensors.index.json"


def model(header, **files):
    return {"model.safetensors": crafted.safetensors(header)} | files


def array(metadata, chunk=None):
    return {"_METADATA": tree(["w"]), "w/.zarray": metadata} | ({"w/0": chunk} if chunk else {})


def beside_a_tree(name, content):
    return {"_METADATA": tree(["w"], kind="None"), name: content}


def many(count, value, start=0):
    """A JSON object of `count` fields."""
    tail = f'":{json.dumps(value, separators=(",", ":"))}'
    return ('{"' + f'{tail},"'.join(map(str, range(start, start + count))) + tail + "}").encode()


def zstd_zeros(size, window_log=17):
    """A frame that does not state its size, of 4 bytes for each 128 KiB."""
    block = (128 << 10 << 3 | 2).to_bytes(3, "little") + b"\0"
    return zstandard.FRAME_HEADER + bytes([0, window_log - 10 << 3]) + block * (size >> 17) + b"\1\0\0"


def declaring(count, key_bytes, value_bytes):
    """A node that gives the lengths of its keys and inline values."""
    keys = varints(count) + bytes(count - 1) + varints(key_bytes) * count
    return sealed(NODE_MAGIC, b"\0\0" + keys + varints(value_bytes) * count + bytes(count))


def fanning_out():
    """Each node is both children of the next, so that 40 of them stand for 2^40 keys."""
    nodes = [leaf_node([b"k"])]
    for height in range(1, 41):
        below = (sum(map(len, nodes[:-1])), len(nodes[-1]))
        nodes.append(interior_node(height, {b"a": below, b"b": below}))
    return ocdbt_item(*nodes, height=40)


def looping():
    length = len(interior_node(1, {b"a": (0, 0)}))
    return ocdbt_item(interior_node(1, {b"a": (0, length)}), height=1)


def inheriting_long_keys():
    leaf = leaf_node([b"k"])
    return ocdbt_item(leaf, interior_node(1, {b"a" * 65_535: (0, len(leaf))}), height=1)


def understating_its_keys():
    leaf = leaf_node([i.to_bytes(3, "big") for i in range(1 << 20)])
    root = interior_node(1, {bytes([i]): (i * len(leaf), len(leaf)) for i in range(17)})
    return ocdbt_item(*[leaf] * 17, root, height=1)


def naming_absent_files(count=70_000):
    keys = [b"%06d" % i for i in range(count)]
    columns = bytes(count) + b"\1" * count + varints(*range(count)) + bytes(count)
    tables = crafted.names(keys, [0] * count) + crafted.names(keys)
    return ocdbt_item(sealed(NODE_MAGIC, b"\0" + tables + columns))


def case(name, files, said, cap=256 * MIB, full=False):
    return pytest.param(files, said, cap, id=name, marks=[pytest.mark.full] if full else [])


NONE = dict(key_metadata=[], value_metadata=dict(value_type="None", skip_deserialize=True))
ZSTD = dict(id="zstd")
CASES = [
    case("header-size", lambda: {"model.safetensors": (1 << 40).to_bytes(8, "little") + b"{}"}, "100000000"),
    case("index-size", lambda: {INDEX: GIB}, "95.4 MiB"),
    case("tree-size", lambda: {"_METADATA": 2 * GIB}, "1.00 GiB"),
    case("zarr-size", lambda: array(GIB), "1.00 MiB"),
    case("step-size", lambda: beside_a_tree("_CHECKPOINT_METADATA", GIB), "64.0 MiB"),
    case("iterator-size", lambda: {"a/_METADATA": tree(), "iter/process_0-of-1.json": GIB}, "64.0 MiB"),
    case("sidecar-size", lambda: beside_a_tree("tensorferry.json", GIB), "256 MiB"),
    case("msgpack-string", lambda: {"checkpoint": b"\xdb\x7f\xff\xff\xff"}, "16 MiB"),
    case("index-depth", lambda: {INDEX: DEEP}, "limit of 128"),
    case(
        "step-depth",
        lambda: beside_a_tree("_CHECKPOINT_METADATA", b'{"custom_metadata":{"a":%b}}' % DEEP),
        "limit of 128",
    ),
    case("sidecar-depth", lambda: beside_a_tree("tensorferry.json", DEEP), "limit of 128"),
    case("zarr-depth", lambda: array(DEEP), "too deep"),
    case(
        "strings-depth",
        lambda: beside_a_tree("_strings.json", b'{"a":' * 9999 + b'""' + b"}" * 9999),
        "limit of 256",
    ),
    case("msgpack-depth", lambda: {"checkpoint": b"\x91" * MIB}, "limit of 256"),
    case(
        "json-values",
        lambda: beside_a_tree("tensorferry.json", b"[" + b"{}," * 6_000_000),
        "10,000,000 values",
    ),
    case("tree-keys", lambda: {"_METADATA": tree(["k"] * 257)}, "256 keys"),
    case("name-keys", lambda: model({"/" * 256: EMPTY}), "257 keys"),
    case("name-bytes", lambda: model({"/" * 8 * MIB: EMPTY}), "32767"),
    case("safetensors-rank", lambda: model(dict(w=entry([1] * 100_000, 0, 4))), "32 axes"),
    case("zarr-rank", lambda: array(zarray([1] * 33)), "32 axes"),
    case(
        "msgpack-rank",
        lambda: {"checkpoint": b"\xc7\x30\x01\x93\xdc\x00\x21" + b"\1" * 33 + b"\xa4int8\xc4\1x"},
        "32 axes",
    ),
    case("safetensors-shape", lambda: model(dict(w=entry([1 << 31] * 3, 0, 0))), "256 TiB"),
    case("zarr-shape", lambda: array(zarray([1 << 62, 4], [1, 1])), "256 TiB"),
    case("chunk-shape", lambda: array(zarray([1], [1 << 60])), "256 TiB"),
    case("chunks", lambda: array(zarray([1 << 40], [1])), "4194304"),
    case("msgpack-leaves", lambda: {"checkpoint": b"\xdd\x7f\xff\xff\xff" + bytes(MIB)}, "1,048,576"),
    case("header-tensors", lambda: model(many(MIB + 1, EMPTY)), "1,048,576", GIB, full=True),
    case(
        "index-tensors",
        lambda: {INDEX: b'{"weight_map":%b}' % many(MIB + 1, "a")},
        "1,048,576",
        GIB,
        full=True,
    ),
    case(
        "shard-tensors",
        lambda: {
            f"m-{i}-of-2.safetensors": crafted.safetensors(many(600_000, EMPTY, i * MIB)) for i in (1, 2)
        },
        "1,048,576",
        GIB,
        full=True,
    ),
    case(
        "tree-leaves",
        lambda: {"_METADATA": b'{"tree_metadata":%b}' % many(MIB + 1, NONE)},
        "1,048,576",
        2 * GIB,
        full=True,
    ),
    case("paths", lambda: model({f"{i}{'/' * 255}": EMPTY for i in range(30_000)}), "256 MiB of names"),
    case(
        "zstd-bomb",
        lambda: array(zarray([8], compressor=ZSTD), zstd_zeros(64 * GIB)),
        "8 bytes decodes to more",
    ),
    case("zstd-window", lambda: array(zarray([MIB], compressor=ZSTD), zstd_zeros(MIB, 31)), "128 MiB"),
    case("node-entries", lambda: ocdbt_item(sealed(NODE_MAGIC, b"\0\0" + varints(1 << 40))), "1048576"),
    case("node-names", lambda: ocdbt_item(declaring(20_000, 65_535, 0)), "256 MiB of names"),
    case("node-value", lambda: ocdbt_item(declaring(1, 0, 1 << 40)), "1048576"),
    case("node-values", lambda: ocdbt_item(declaring(5000, 0, MIB)), "4 GiB"),
    case("inherited-keys", inheriting_long_keys, "65535"),
    case("stated-keys", lambda: ocdbt_item(leaf_node([b"k"]), keys=1 << 40), "16,777,216"),
    case("understated-keys", understating_its_keys, "16,777,216", GIB, full=True),
    case("absent-files", naming_absent_files, "is missing"),
    case("b-tree-loop", looping, "twice"),
    case("b-tree-fan", fanning_out, "twice"),
]


def refusal(*args, cap=256 * MIB):
    message = cli.error(*args, "--threads", 1, "--memory", "64MiB", under=("prlimit", f"--as={cap}"))
    assert len(message) < 2000
    return message


@pytest.mark.parametrize(("files", "said", "cap"), CASES)
def test_a_checkpoint_past_a_limit(tmp_path, files, said, cap):
    source = crafted.write(tmp_path / "source", files())
    message = refusal("convert", source, tmp_path / "output", "--to", "orbax", cap=cap)
    assert said in message
    assert str(source) in message or message.split()[1] == "w:"
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("content", "said"), [(GIB, "limit"), (b"[" * 100 + b"]" * 100, "levels")], ids=["size", "depth"]
)
@pytest.mark.parametrize("name", ["config.json", "recipe.yaml"])
def test_a_config_or_recipe_past_a_limit(tmp_path, name, content, said):
    source = crafted.write(
        tmp_path / "source", model(dict(w=EMPTY), **{"config.json": dict(a=1), name: content})
    )
    flags = ["--recipe", source / name] if name.endswith("yaml") else []
    message = refusal("convert", source, tmp_path / "output", *flags)
    assert said in message
    assert name in message


def test_more_bytes_than_one_conversion_takes(tmp_path):
    source = crafted.write(tmp_path / "source", array(zarray([1 << 47])))
    assert "64 TiB" in refusal("convert", source, tmp_path / "output", "--to", "safetensors")


def test_a_checkpoint_at_the_limits_is_converted(tmp_path):
    name = "k/" * 255 + "k" * (32767 - 510)
    files = {"model.safetensors": crafted.safetensors({name: entry([1] * 32, 0, 4)}, b"data")}
    source = crafted.write(tmp_path / "source", files)
    cli.convert(source, tmp_path / "output", "--to", "orbax")
    assert cli.digests(tmp_path / "output") == cli.digests(source)
    assert list(cli.digests(source)) == [name]
