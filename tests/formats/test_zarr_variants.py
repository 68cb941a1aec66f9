"""Forms that Orbax does not use are read as the real tools read them, or refused by name."""

import json

import numpy as np
import pytest
import safetensors
import tensorstore

from support import cli, crafted
from support.arrays import values
from support.forked import forked
from support.weights import digests


def codec(name, **configuration):
    return dict(name=name, configuration=configuration)


BYTES, CRC = codec("bytes", endian="little"), codec("crc32c")


def shards(codecs=(BYTES,), shape=(1, 2), **more):
    return codec("sharding_indexed", chunk_shape=list(shape), codecs=list(codecs), **more)


def v2(dtype="<f4", **metadata):
    return dict(driver="zarr", metadata=dict(dtype=dtype, chunks=[2, 4], compressor=None) | metadata)


def v3(*codecs, dtype="float32", **metadata):
    grid = codec("regular", chunk_shape=[2, 4])
    return dict(
        driver="zarr3", metadata=dict(data_type=dtype, chunk_grid=grid, codecs=codecs or [BYTES], **metadata)
    )


def ocdbt(**config):
    return v3() | dict(kvstore=dict(driver="ocdbt", config=config))


READ = {
    "slashes": v2(dimension_separator="/"),
    "dots": v3(chunk_key_encoding=codec("default", separator=".")),
    "old-keys": v3(chunk_key_encoding=codec("v2")),
    "nan": v2(fill_value="NaN"),
    "infinity": v2("<f2", fill_value="Infinity"),
    "minus-infinity": v3(dtype="bfloat16", fill_value="-Infinity"),
    "fraction": v3(dtype="float64", fill_value=0.1),
    "least": v3(dtype="int16", fill_value=-32768),
    "most": v2("|u1", fill_value=255),
    "true": v3(dtype="bool", fill_value=True),
    "named-axes": v3(dimension_names=["a", "b"], attributes=dict(unit="m")),
    "inner-chunks": v3(shards([BYTES, codec("zstd", checksum=True), CRC]), fill_value=2),
    "index-first": v3(shards(index_location="start", index_codecs=[BYTES])),
    "all-indirect": ocdbt(max_inline_value_bytes=0, compression=None),
    "many-versions": ocdbt(version_tree_arity_log2=1, max_decoded_node_bytes=50),
}
REFUSED = {
    "order": v2(order="F"),
    ">f4": v2(">f4"),
    "zlib": v2(compressor=dict(id="zlib")),
    "big": v3(codec("bytes", endian="big")),
    "transpose": v3(codec("transpose", order=[1, 0]), BYTES),
    "gzip": v3(BYTES, codec("gzip")),
    "sharding_indexed": v3(shards([shards(shape=(1, 1))])),
    "fill value": v3(fill_value="0x7fc00001"),
    "numbered": ocdbt(manifest_kind="numbered"),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """For each form, an item whose array is written in part, and the array as TensorStore reads it."""

    def write(folder, spec):
        is_ocdbt = "kvstore" in spec
        base = f"file://{folder}/"
        kvstore = spec["kvstore"] | dict(base=base, path="w/") if is_ocdbt else base + "w/"
        array = tensorstore.open(spec | dict(kvstore=kvstore), create=True, shape=[5, 7]).result()
        for row in range(3):
            array[row] = values((3, 7), array.dtype.numpy_dtype)[row]
        crafted.write(folder, {"_METADATA": crafted.tree(["w"], use_zarr3=spec["driver"] == "zarr3")})
        return folder, digests(dict(w=array.read().result()))

    root = tmp_path_factory.mktemp("specs")
    forms = enumerate((READ | REFUSED).items())
    return forked(lambda: {name: write(root / str(i), spec) for i, (name, spec) in forms})()


@pytest.mark.parametrize("form", READ)
def test_a_form_is_read_as_tensorstore_reads_it(written, form):
    item, wanted = written[form]
    assert cli.digests(item) == wanted


@pytest.mark.parametrize("form", REFUSED)
def test_a_form_is_refused_by_name(written, form):
    message = cli.error("inspect", written[form][0])
    assert form in message
    assert "not supported" in message


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (dict(codecs=["bytes"], chunk_key_encoding="default", note=dict(must_understand=False)), None),
        (dict(offset=[1]), "offset"),
        (dict(codecs=[]), "codecs"),
        (dict(fill_value=128), "128"),
        (dict(storage_transformers=[dict(name="moved")]), "moved"),
        (dict(codecs=[shards(shape=[1], index_codecs=[BYTES], index_location="middle")]), "middle"),
    ],
)
def test_zarr_3_metadata_from_other_writers(tmp_path, change, said):
    metadata = dict(
        zarr_format=3, node_type="array", shape=[2], data_type="int8", fill_value=0, codecs=[BYTES]
    )
    metadata |= dict(chunk_grid=codec("regular", chunk_shape=[2]), chunk_key_encoding=codec("default"))
    files = {
        "_METADATA": crafted.tree(["w"], use_zarr3=True),
        "w/zarr.json": metadata | change,
        "w/c/0": b"\1\2",
    }
    item = crafted.write(tmp_path / "item", files)
    if said:
        assert said in cli.error("inspect", item).replace(str(item), "")
    else:
        assert cli.digests(item) == digests(dict(w=np.int8([1, 2])))


@pytest.mark.parametrize("keys", [[b"b", b"a"], [b"a", b"a"], []], ids=["descending", "twice", "empty"])
def test_a_node_that_tensorstore_refuses_is_refused(tmp_path, keys):
    good = crafted.write(tmp_path / "good", crafted.ocdbt_item(crafted.leaf_node([b"a", b"b"])))
    bad = crafted.write(tmp_path / "bad", crafted.ocdbt_item(crafted.leaf_node(keys)))

    @forked
    def listed(item):
        return tensorstore.KvStore.open(dict(driver="ocdbt", base=f"file://{item}/")).result().list().result()

    assert sorted(listed(good)) == [b"a", b"b"]
    with pytest.raises(ChildProcessError, match="b-tree node"):
        listed(bad)
    assert "OCDBT" in cli.error("inspect", bad)


W = json.dumps(crafted.entry([1], 0, 4)).encode()


@pytest.mark.parametrize(
    "header",
    [
        b' {"w":%b}\n ' % W,
        b'{"__metadata__":null,"\\u00e9":%b}' % W,
        b'{"w":{"data_offsets":[0,4],"other":[{}],"shape":[],"dtype":"I32"}}',
        b'{"w":%b}{}' % W,
        b'{"w":%b}\0' % W,
        b'{"w":%b,}' % W,
        b'{"\xff":%b}' % W,
        b'{"w":%b,"v":%b}' % (W, W),
        b'{"w":%b}' % W.replace(b"[1]", b"[1.0]"),
        b"{}",
    ],
)
def test_a_safetensors_header_is_judged_as_the_reference_judges_it(tmp_path, header):
    content = crafted.safetensors(header, b"data")
    folder = crafted.write(tmp_path, {"model.safetensors": content})
    try:
        wanted = [name for name, _ in safetensors.deserialize(content)]
    except safetensors.SafetensorError:
        assert "model.safetensors" in cli.error("inspect", folder)
    else:
        assert list(cli.digests(folder)) == wanted
