"""Stacks and unstacks the layers of a MaxText tree that is in memory."""

from typing import Any

import numpy as np

from tensorferry import _core
from tensorferry._arrays import Shape, described, slices_of, type_of
from tensorferry._options import PathLike, checked, model_options
from tensorferry._tree import EMPTY, flatten, is_abstract, is_jax, nest


@checked
def stack_layers(
    tree: Any, *, cache: bool = False, config: PathLike | None = None, model: str | None = None
) -> Any:
    """Returns a MaxText tree in the scanned layout, as nested dicts.

    Shardings are kept, and the new layer axis is not sharded.

    Args:
        tree: A tree with MaxText's names. Its leaves may be abstract.
        cache: Whether the tree is a prefill KV cache. If so, all layers are stacked on axis 0 of one
            `decoder/layers`, with DeepSeek's dense layers first, as MaxText's engine does.
        config: The model's config.json, or a folder that contains it. It is needed only if the tree's keys
            do not show how its layers are arranged.
        model: A MaxText model name, as an alternative to `config`.
    """
    return _restack(tree, True, cache, 0, model_options(config, model, None))


@checked
def unstack_layers(
    tree: Any,
    *,
    cache: bool = False,
    dense_layers: int = 0,
    config: PathLike | None = None,
    model: str | None = None,
) -> Any:
    """Returns a MaxText tree in the unscanned layout. This is the inverse of `stack_layers`.

    Args:
        tree: A tree with MaxText's names. Its leaves may be abstract.
        cache: Whether the tree is a stacked prefill KV cache.
        dense_layers: The number of leading dense layers in a DeepSeek cache. `config` or `model` can supply
            it instead.
        config: The model's config.json, or a folder that contains it. It is needed only if the tree's keys
            do not show how its layers are arranged.
        model: A MaxText model name, as an alternative to `config`.
    """
    return _restack(tree, False, cache, dense_layers, model_options(config, model, None))


def _restack(tree: Any, scanned: bool, cache: bool, dense_layers: int, model: _core.ModelOptions) -> Any:
    arrays, types, results = [], [], []
    for leaf in flatten(tree)[0]:
        kind = type_of(leaf)
        if kind.dtype:
            # A typed key's own shape is the one that is stacked.
            types.append((leaf.path, kind._replace(shape=np.shape(leaf.value))))
            arrays.append(leaf.value)
        else:
            results.append((leaf.path, EMPTY[leaf.empty]() if leaf.empty else leaf.value))
    restacked = described(types).restack(scanned, cache, dense_layers, model)
    for path, shape, inputs, origin, size, axes in restacked:
        parts = [arrays[index] for index in inputs]
        is_unchanged = len(parts) == 1 and np.shape(parts[0]) == shape
        results.append(
            (path, parts[0] if is_unchanged else _assemble(parts, slices_of(origin, size), shape, axes))
        )
    return nest(results)


def _assemble(parts: list[Any], box: tuple[slice, ...], shape: Shape, axes: Shape) -> Any:
    """`axes` gives, for each axis of the result, the axis of the parts that it is, or -1."""
    own = [axis for axis, source in enumerate(axes) if source >= 0]
    new = [axis for axis, source in enumerate(axes) if source < 0]

    def join(numpy: Any, parts: list[Any]) -> Any:
        pieces = [part[box].reshape([shape[axis] for axis in own]) for part in parts]
        stacked = numpy.stack(pieces).reshape([shape[axis] for axis in new + own])
        return stacked.transpose([int(axis) for axis in np.argsort(new + own)])

    if not is_jax(parts[0]):
        return np.ascontiguousarray(join(np, [np.asarray(part) for part in parts])).reshape(shape)
    import jax

    # Under jit an array has no sharding to ask for, and the compiler carries it along.
    sharding, kept = getattr(parts[0], "sharding", None), None
    if isinstance(sharding, jax.sharding.NamedSharding):
        spec = (*sharding.spec, *[None] * parts[0].ndim)
        kept = sharding.update(spec=jax.sharding.PartitionSpec(*(spec[i] if i >= 0 else None for i in axes)))
    if is_abstract(parts[0]):
        return jax.ShapeDtypeStruct(shape, parts[0].dtype, sharding=kept)
    joined = join(jax.numpy, parts)
    return joined if kept is None else jax.device_put(joined, kept)
