"""Blosc chunks: the byte planes that we write, and whatever TensorStore writes."""

import json
import struct

import numpy as np
import pytest
import tensorstore

import tensorferry
from support import cli, stock_orbax
from support.arrays import values
from support.conditions import files
from support.forked import forked
from support.weights import BF16, digests, write_weights

ZARRS = pytest.mark.parametrize("zarr", [2, 3])


def with_planes(folder, weights, *flags):
    source = write_weights(folder / "source.safetensors", weights)
    cli.convert(source, folder / "item", "--to", "orbax", "--compress", "planes", *flags)
    return folder / "item"


@forked
def rewrite(item, arrays, zarr, compressors):
    """Has TensorStore store each array of an item without OCDBT anew, as one chunk."""
    for (name, array), compressor in zip(arrays.items(), compressors, strict=True):
        metadata = dict(compressor=compressor) if zarr == 2 else dict(codecs=compressor)
        spec = dict(driver=f"zarr{zarr}", kvstore=f"file://{item}/{name}/", metadata=metadata)
        layout = tensorstore.ChunkLayout(chunk_shape=array.shape)
        options = dict(dtype=array.dtype, shape=array.shape, chunk_layout=layout)
        tensorstore.open(spec, create=True, delete_existing=True, **options).result().write(array).result()


def by_tensorstore(folder, arrays, compressors, zarr=2):
    item = with_planes(folder, arrays, "--no-ocdbt", "--zarr", zarr)
    rewrite(item, arrays, zarr, compressors)
    (item / "tensorferry.json").unlink()
    return item


def blosc(cname="lz4", shuffle=1, blocksize=0, clevel=1):
    return dict(id="blosc", cname=cname, shuffle=shuffle, blocksize=blocksize, clevel=clevel)


def test_a_real_model_shrinks_to_under_69_percent(smollm2, tmp_path):
    report = cli.convert(smollm2, tmp_path / "planes", "--to", "orbax", "--compress", "planes")
    stored = sum(size for path, size in files(tmp_path / "planes").items() if path.parts[0] != "huggingface")
    assert stored <= 0.69 * report["bytes"]
    assert cli.report("diff", smollm2, tmp_path / "planes")["equal"]


@ZARRS
def test_stock_orbax_reads_every_length_of_block(tmp_path, zarr):
    # Blosc splits a block into planes from 128 elements on, and our blocks have up to 256 KiB.
    lengths = [1, 127, 128, 129, 2**17 - 1, 2**17, 2**17 + 1, 3 * 2**17 + 2]
    weights = {f"{np.dtype(t).name}_{n}": values((n,), t) for n in lengths for t in ("u1", BF16, "f4", "i8")}
    weights |= dict(zeros=np.zeros(300_000, BF16), upcast=values((300_000,), BF16).astype("f4"))
    item = with_planes(tmp_path, weights, "--zarr", zarr)
    assert digests(stock_orbax.restore(item)) == cli.digests(item) == digests(weights)


def test_planes_of_zeros_take_no_room(tmp_path):
    upcast = values((1000, 1000), BF16).astype("f4")
    assert sum(files(with_planes(tmp_path, dict(w=upcast))).values()) < 0.36 * upcast.nbytes


@ZARRS
def test_every_compressor_and_shuffle_of_tensorstore_is_read(tmp_path, zarr):
    forms = [blosc(name, shuffle) for name in ("blosclz", "lz4", "zlib", "zstd") for shuffle in (0, 1, 2)]
    forms += [blosc(clevel=0), blosc("zstd", blocksize=1000), blosc("zstd", blocksize=2**21)]
    if zarr == 3:
        shuffles = ("noshuffle", "shuffle", "bitshuffle")
        forms = [form | dict(shuffle=shuffles[form["shuffle"]], typesize=4) for form in forms]
        forms = [["bytes", dict(name=form.pop("id"), configuration=form), "crc32c"] for form in forms]
    arrays = {f"w{i}": values((701 + i, 999), BF16).astype("f4") for i in range(len(forms))}
    assert cli.digests(by_tensorstore(tmp_path, arrays, forms, zarr)) == digests(arrays)


def test_blocks_out_of_order_as_threads_write_them(tmp_path):
    weights = dict(w=values((2**19,), BF16))
    chunk = with_planes(tmp_path, weights, "--zarr", 2, "--no-ocdbt") / "w/0"
    frame = chunk.read_bytes()
    starts = struct.unpack_from("<4I", frame, 16)
    blocks = [frame[start:end] for start, end in zip(starts, (*starts[1:], None), strict=True)]
    order, moved = (2, 0, 3, 1), {}
    for i, number in enumerate(order):
        moved[number] = 32 + sum(len(blocks[before]) for before in order[:i])
    table = struct.pack("<4I", *(moved[number] for number in range(4)))
    chunk.write_bytes(frame[:16] + table + b"".join(blocks[number] for number in order))
    (tmp_path / "item/tensorferry.json").unlink()
    assert cli.digests(tmp_path / "item") == digests(weights)


@pytest.mark.full
@pytest.mark.parametrize("length", [pytest.param(7, marks=pytest.mark.full), 300])
def test_no_bit_of_a_frame_s_head_gives_wrong_values(tmp_path, length):
    weights = dict(w=values((length,), BF16))
    chunk = with_planes(tmp_path, weights, "--zarr", 2, "--no-ocdbt") / "w/0"
    frame = chunk.read_bytes()
    for bit in range(24 * 8):
        chunk.write_bytes((int.from_bytes(frame, "little") ^ 1 << bit).to_bytes(len(frame), "little"))
        done = cli.run("inspect", tmp_path / "item", "--digest", "--json", status=None)
        assert done.returncode in (0, 2), bit
        if done.returncode == 0:
            assert json.loads(done.stdout)["tensors"][0]["sha256"] == digests(weights)["w"][2], bit


@pytest.mark.parametrize(
    ("field", "value", "said"), [(4, 2**31 - 1, "header"), (8, 2**30, "limits"), (8, 2, "limits")]
)
def test_sizes_past_the_limits_are_refused(tmp_path, field, value, said):
    chunk = with_planes(tmp_path, dict(w=values((2**19,), BF16)), "--zarr", 2, "--no-ocdbt") / "w/0"
    frame = bytearray(chunk.read_bytes())
    struct.pack_into("<I", frame, field, value)
    chunk.write_bytes(frame)
    message = cli.refusal(tmp_path / "item", tmp_path / "output", "--to", "safetensors")
    assert said in message
    assert "w/0" in message


@pytest.mark.parametrize(
    "compressor", [blosc(), blosc("zstd", blocksize=2**23), dict(id="zstd", level=22)], ids=str
)
def test_large_chunks_blocks_and_windows_stay_in_the_budget(tmp_path, compressor):
    size = 2**27 if compressor == blosc() else 2**24
    arrays = {f"w{i}": np.full(size, i + 1, "u1") for i in range(1 if compressor == blosc() else 8)}
    item = by_tensorstore(tmp_path, arrays, [compressor] * len(arrays))
    assert cli.peak_mib("check", item, "--memory", "128MiB", "--threads", 8) < 128 + 32


@pytest.mark.parametrize("zarr", [2, 3])
def test_a_manager_saves_planes_that_orbax_reads(tmp_path, zarr):
    tree = dict(w=values((1024, 1024), "bfloat16"), step=np.arange(3))
    with tensorferry.CheckpointManager(tmp_path, compress="planes", zarr=zarr) as manager:
        manager.save(1, tree)
        assert digests(manager.restore(1)) == digests(tree)
    assert sum(files(tmp_path).values()) < 0.69 * tree["w"].nbytes
    assert digests(stock_orbax.restore(tmp_path / "1/default")) == digests(tree)
