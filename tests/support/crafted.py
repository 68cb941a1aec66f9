"""Checkpoint files made byte by byte, in forms that no real tool writes."""

import json
import os

import google_crc32c

MANIFEST_MAGIC, NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"


def write(folder, files):
    """A number stands for that many zeros, and a dict for its JSON."""
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            file.touch()
            os.truncate(file, content)
        else:
            file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, start, end, dtype="F32"):
    return dict(dtype=dtype, shape=shape, data_offsets=[start, end])


def tree(*paths, kind="np.ndarray", **fields):
    """The _METADATA of an Orbax item."""
    value = dict(value_type=kind, skip_deserialize=kind == "None")
    leaves = {
        str(path): dict(key_metadata=[dict(key=key, key_type=2) for key in path], value_metadata=value)
        for path in paths
    }
    return dict(tree_metadata=leaves, **fields)


def zarray(shape, chunks=None, **fields):
    plain = dict(zarr_format=2, dtype="|u1", order="C", filters=None, compressor=None, fill_value=None)
    return plain | dict(shape=shape, chunks=chunks or shape) | fields


def varints(*numbers):
    out = bytearray()
    for number in numbers:
        while number >= 0x80:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


def sealed(magic, body):
    head = magic + (len(body) + 18).to_bytes(8, "little") + b"\0\0" + body
    return head + google_crc32c.value(head).to_bytes(4, "little")


def names(texts, marks=None):
    """OCDBT's columns of strings, here with no shared prefixes."""
    lengths = varints(len(texts), *[0] * (len(texts) - 1), *map(len, texts), *(marks or []))
    return lengths + b"".join(texts)


def leaf_node(keys, file=b"d", length=0):
    """Every key's value is the first `length` bytes of `file`."""
    count = len(keys)
    columns = varints(length) * count + b"\1" * count + bytes(2 * count)
    return sealed(NODE_MAGIC, b"\0" + names([file], [0]) + names(keys) + columns)


def interior_node(height, children):
    """`children` maps a key, which those below it start with, to an offset and a length in the file d."""
    keys, (offsets, lengths) = list(children), zip(*children.values(), strict=True)
    columns = bytes(len(keys)) + varints(*offsets, *lengths) + bytes(3 * len(keys))
    return sealed(NODE_MAGIC, bytes([height]) + names([b"d"], [0]) + names(keys, map(len, keys)) + columns)


def ocdbt_item(*nodes, height=0, keys=1, file=b"d"):
    """An item with the array w, whose root is the last of `nodes`."""
    data = b"".join(nodes)
    root = varints(1, 1, height, 0, len(data) - len(nodes[-1]), len(nodes[-1]), keys, 0, 0)
    body = bytes(17) + varints(1024, 1 << 20, 4, 0) + names([file], [0]) + root + bytes(9)
    return {"_METADATA": tree(["w"]), "manifest.ocdbt": sealed(MANIFEST_MAGIC, body), "d": data}
