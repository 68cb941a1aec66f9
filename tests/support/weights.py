"""Hugging Face folders as dicts of NumPy arrays, through the safetensors package."""

import hashlib
import json
import shutil

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

BF16 = ml_dtypes.bfloat16
FP8 = ml_dtypes.float8_e4m3fn
INDEX = "model.safetensors.index.json"
DTYPES = dict(BF16=BF16, F8_E4M3=FP8, F16="f2", F32="f4", F64="f8", U8="u1", I32="i4", I64="i8", BOOL="?")
DTYPES |= dict(I8="i1", F8_E8M0=ml_dtypes.float8_e8m0fnu)


def read_weights(path):
    """The tensors of a safetensors file, or of all those in a folder."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    assert files
    return {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for file in files
        for name, tensor in sorted(safetensors.deserialize(file.read_bytes()))  # Its own order is random.
    }


def write_weights(file, weights, metadata=None):
    contiguous = {name: np.asarray(array, order="C") for name, array in weights.items()}
    safetensors.numpy.save_file(contiguous, file, metadata)
    return file


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def write_model(folder, config, weights, shards=1):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    where = {name: files[i * shards // len(weights)] for i, name in enumerate(sorted(weights))}
    for file in files:
        write_weights(folder / file, {n: weights[n] for n in where if where[n] == file}, {"format": "pt"})
    if shards > 1:
        size = sum(array.nbytes for array in weights.values())
        (folder / INDEX).write_text(json.dumps(dict(metadata=dict(total_size=size), weight_map=where)))
    return folder


def edited(model, folder, change=None, shards=1, **config):
    """A copy of a model with those config fields, after `change` has edited its dict of weights."""
    weights = {name: array.copy() for name, array in read_weights(model).items()}
    if change:
        change(weights)
    return write_model(folder, read_config(model) | config, weights, shards)


def one_value_changed(weights):
    weights["model.layers.1.self_attn.o_proj.weight"][3, 5] += 1


def digests(arrays):
    """Maps each name to (dtype, shape, SHA-256), so that == compares bit for bit and fails readably."""
    return {
        name: (array.dtype.name, list(array.shape), hashlib.sha256(array.tobytes()).hexdigest())
        for name, array in arrays.items()
    }


def assert_same_weights(folder, other):
    assert digests(read_weights(folder)) == digests(read_weights(other))


def flatten(tree, prefix=""):
    """The leaves of nested dicts, by their keys joined with a slash."""
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {name: leaf for key in tree for name, leaf in flatten(tree[key], f"{prefix}{key}/").items()}


def nest(leaves):
    """The inverse of flatten()."""
    tree = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = leaf
    return tree


def unrecorded(checkpoint):
    """Makes a converted checkpoint into one such as stock MaxText saves."""
    (checkpoint / "0/items/tensorferry.json").unlink()
    shutil.rmtree(checkpoint / "0/items/huggingface")
    return checkpoint


def adapter_of(model, folder, modules, saved=(), seed=0):
    """A PEFT adapter with random factors for `modules`, and new values for the weights `saved`."""
    weights, draw = read_weights(model), np.random.default_rng(seed)
    tensors = {f"{name}.weight": draw.normal(size=weights[f"{name}.weight"].shape) for name in saved}
    for name in modules:
        outputs, inputs = weights[f"{name}.weight"].shape
        tensors[f"{name}.lora_A.weight"] = draw.normal(size=(4, inputs))
        tensors[f"{name}.lora_B.weight"] = draw.normal(size=(outputs, 4))
    folder.mkdir()
    tensors = {f"base_model.model.{name}": array.astype(BF16) for name, array in tensors.items()}
    write_weights(folder / "adapter_model.safetensors", tensors)
    config = dict(peft_type="LORA", r=4, lora_alpha=8, target_modules=modules, modules_to_save=list(saved))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
