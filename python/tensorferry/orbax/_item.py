"""Looks at what one of Orbax's tree handlers was asked to save, and describes it as that handler would."""

import base64
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from tensorferry import _core
from tensorferry._arrays import Shape, type_of
from tensorferry._errors import Error
from tensorferry._exchange import digest_of
from tensorferry._patch import find
from tensorferry._shards import borrow
from tensorferry._tree import Leaf, Path, key_of, name_of, stored_name
from tensorferry.orbax._stock import (
    DeclinedError,
    ForeignItemError,
    declining_on_drift,
    require_known,
    require_plain,
)

TREE_METADATA = "orbax.checkpoint._src.metadata.tree.InternalTreeMetadata"
DESCRIBE_SHARDING = "orbax.checkpoint._src.metadata.sharding.from_jax_sharding"
STOCK_HANDLERS = {
    *(f"{kind}Handler" for kind in ("Array", "SingleReplicaArray", "Numpy", "Scalar", "String")),
    *(f"{kind}LeafHandler" for kind in ("Array", "Numpy", "Scalar", "String")),
}
FLOATS = {"bfloat16", "float16", "float32"}
# The sizes of chunks and files are the engine's to choose.
KNOWN_ITEM_ARGUMENTS = {"item", "save_args", "custom_metadata", "ocdbt_target_data_file_size"}
KNOWN_LEAF_ARGUMENTS = {"dtype", "aggregate", "chunk_byte_size", "shard_axes"}


class _DeviceArray(NamedTuple):
    sharding: Any
    shard_shape: Shape
    key_generator: str


@dataclasses.dataclass
class Item:
    tree: _core.Tree
    digest: str  # of the paths and types
    zarr: int
    ocdbt: bool
    may_compress: bool
    most_staging_bytes: int
    files: Callable[[], dict[str, bytes]]  # makes the files that describe the tree, and holds no array


class SharedNameError(Error):
    """Two leaves have one stored name. Stock Orbax would save one over the other."""


@declining_on_drift()
def item_of(handler: Any, directory: Any, args: Any, members: list[int] | None) -> Item | None:
    """Returns None for a tree that has no array. Raises DeclinedError, also for what stock Orbax refuses."""
    if getattr(args, "partial_save_mode", False):
        raise DeclinedError("it makes no partial saves")
    require_known(_changed_fields(args, KNOWN_ITEM_ARGUMENTS))
    if handler._primary_host is None:
        raise DeclinedError("with primary_host=None each process has a folder of its own")
    infos = handler._get_param_infos(args.item, directory, use_ocdbt=handler._use_ocdbt)
    leaves, casts = _leaves(infos, args, handler._type_handler_registry)
    if all(isinstance(leaf.value, str) for leaf in leaves):
        return None
    try:
        tree = borrow(leaves, members, casts)
        _core.require_storable(tree, handler._use_ocdbt)
    except Error as error:
        raise DeclinedError(error.problem) from error

    arrays = {
        stored_name(leaf.path): _described(leaf) for leaf in leaves if isinstance(leaf.value, jax.Array)
    }
    array_handler = _innermost(handler._type_handler_registry.get(jax.Array)) if arrays else None
    describe = functools.partial(
        find(TREE_METADATA).build,
        use_ocdbt=handler._use_ocdbt,
        use_zarr3=handler._use_zarr3,
        custom_metadata=_copied(args.custom_metadata),
        pytree_metadata_options=handler._pytree_metadata_options,
    )
    has_shardings = bool(array_handler and array_handler._enable_write_sharding_file)
    has_array_metadata = bool(array_handler and array_handler._array_metadata_store)
    limit = handler._save_device_host_concurrent_bytes
    return Item(
        tree,
        digest_of([(leaf.path, type_of(leaf)._replace(text="")) for leaf in leaves] + list(casts.items())),
        3 if handler._use_zarr3 else 2,
        handler._use_ocdbt,
        jax.tree.leaves(infos)[0].use_compression,
        limit if isinstance(limit, int) else handler._max_save_device_host_concurrent_bytes or 0,
        functools.partial(_files, describe, infos, arrays, has_shardings, has_array_metadata),
    )


def _leaves(infos: Any, args: Any, registry: Any) -> tuple[list[Leaf], dict[Path, str]]:
    """Returns the leaves in Orbax's order, and the dtypes that some are to be cast to."""
    flat_infos, structure = jax.tree.flatten_with_path(infos)
    try:
        options = (
            [None] * len(flat_infos) if args.save_args is None else structure.flatten_up_to(args.save_args)
        )
    except ValueError as error:
        raise DeclinedError("save_args has another structure than the tree") from error
    leaves: dict[str, Leaf] = {}
    casts: dict[Path, str] = {}
    checked_types: set[type] = set()
    for (keys, info), value, option in zip(
        flat_infos, structure.flatten_up_to(args.item), options, strict=True
    ):
        if ocp.utils.is_empty_node(value):
            continue
        leaf = Leaf(tuple(map(key_of, keys)), value)
        if type(value) not in checked_types:
            _require_stock_handler(registry, type(value))
            checked_types.add(type(value))
        if _is_refused_by_orbax(value):
            raise DeclinedError(
                f"{name_of(leaf.path)} is empty, is uint4, or is on one process's devices only"
            )
        if info.name != stored_name(leaf.path):
            raise DeclinedError(f"Orbax has a name of its own for {name_of(leaf.path)}")
        if (other := leaves.setdefault(info.name, leaf)) is not leaf:
            raise SharedNameError(
                f"{name_of(other.path)} and {name_of(leaf.path)} would share the stored name {info.name!a}",
                "Orbax joins keys with dots, and would load one value for both.",
                "rename one of them",
            )
        if isinstance(option, ocp.SaveArgs):
            require_known(_changed_fields(option, KNOWN_LEAF_ARGUMENTS))
            if cast := _cast_of(leaf, option.dtype):
                casts[leaf.path] = cast
    return list(leaves.values()), casts


def _changed_fields(arguments: Any, known: set[str]) -> list[str]:
    fields = (each for each in dataclasses.fields(arguments) if each.name not in known)
    return [each.name for each in fields if getattr(arguments, each.name) != each.default]


def _cast_of(leaf: Leaf, dtype: Any) -> str | None:
    if dtype is None or isinstance(leaf.value, str | bytes):
        return None
    kind, wanted = type_of(leaf), str(np.dtype(dtype).name)
    if kind.kind == "key" or wanted == kind.dtype:
        return None
    # Elsewhere NumPy and TensorStore differ, in rounding and in what becomes of a value out of range.
    rounds_once = {kind.dtype, wanted} <= FLOATS or (kind.dtype, wanted) == ("float64", "float32")
    if not rounds_once and not np.can_cast(kind.dtype, wanted):
        raise DeclinedError(f"it does not cast {kind.dtype} to {wanted} in a save")
    return wanted


def _innermost(handler: Any) -> Any:
    """Returns the handler of v0 that one of v1 has wrapped."""
    leaf_handler = getattr(handler, "_leaf_handler", handler)
    return getattr(leaf_handler, "_handler_impl", leaf_handler)


def _require_stock_handler(registry: Any, kind: type) -> None:
    if not registry.has(kind):
        raise DeclinedError(f"a leaf is a {kind.__name__}")
    outer = registry.get(kind)
    handler = _innermost(outer)
    for each in (type(getattr(outer, "_leaf_handler", outer)), type(handler)):
        if each.__name__ not in STOCK_HANDLERS or not each.__module__.startswith("orbax."):
            raise ForeignItemError(f"a leaf of type {kind.__name__} has the custom handler {each.__name__}")
    require_plain(handler)
    if isinstance(handler, ocp.type_handlers.ArrayHandler):
        if handler._primary_host is None or handler._replica_id != 0:
            raise DeclinedError("the arrays' handler has a primary_host or a replica_id of its own")
        if type(handler._callback).__name__ != "DefaultSerializationStatusCallback":
            raise DeclinedError("the arrays' handler has a callback")


def _is_refused_by_orbax(value: Any) -> bool:
    if isinstance(value, jax.Array) and jax.process_count() > 1 and value.is_fully_addressable:
        return True
    return getattr(value, "size", 1) == 0 or str(getattr(value, "dtype", "")) == "uint4"


def _copied(custom_metadata: Any) -> Any:
    """The files are made in the background, when the caller may have changed its own."""
    try:
        return json.loads(json.dumps(custom_metadata))
    except TypeError as error:
        raise DeclinedError(f"the custom metadata is not JSON: {error}") from error


def _described(leaf: Leaf) -> _DeviceArray:
    kind, sharding = type_of(leaf), leaf.value.sharding
    shape = (*sharding.shard_shape(leaf.value.shape), *kind.shape[leaf.value.ndim :])
    return _DeviceArray(sharding, shape, kind.text)


def _files(
    describe: Callable[[Any], Any],
    infos: Any,
    arrays: dict[str, _DeviceArray],
    has_shardings: bool,
    has_array_metadata: bool,
) -> dict[str, bytes]:
    def with_write_shape(info: Any) -> Any:
        is_listed = has_array_metadata and info.value_typestr == "jax.Array" and info.name in arrays
        return info.replace(write_shape=arrays[info.name].shard_shape) if is_listed else info

    files = {"_METADATA": describe(jax.tree.map(with_write_shape, infos)).to_json()}
    if has_shardings:
        text_of = functools.cache(_sharding_text)
        files["_sharding"] = {
            base64.urlsafe_b64encode(name.encode()).decode(): text_of(array.sharding)
            for name, array in arrays.items()
        }
    if has_array_metadata:
        entries = [dict(array_metadata=_array_metadata(name, array)) for name, array in arrays.items()]
        files["array_metadatas/process_0"] = dict(array_metadatas=entries)
    return {name: json.dumps(content).encode() for name, content in files.items()}


def _sharding_text(sharding: Any) -> str:
    """Returns an empty text for a kind of sharding that Orbax does not record."""
    described = find(DESCRIBE_SHARDING)(sharding)
    return str(described.to_serialized_string()) if described else ""


def _array_metadata(name: str, array: _DeviceArray) -> dict[str, Any]:
    extra = dict(random_key_impl=array.key_generator) if array.key_generator else None
    return dict(
        param_name=name, write_shape=array.shard_shape, chunk_shape=array.shard_shape, ext_metadata=extra
    )
