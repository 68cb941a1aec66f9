"""Gives NNX state the paths that a Linen training state has, as MaxText stores its runs."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorferry import _core
from tensorferry._arrays import described, type_of
from tensorferry._tree import Leaf, Path, flatten, is_abstract


def recomputed(leaves: list[Leaf]) -> set[int]:
    """Returns the indices of a model's caches and intermediates, which are not training state."""
    kinds = {leaf.variable for leaf in leaves if leaf.variable}
    if not kinds:
        return set()
    from flax import nnx

    if not any(issubclass(kind, nnx.Param) for kind in kinds):
        return set()
    passing = {kind for kind in kinds if issubclass(kind, (nnx.Cache, nnx.Intermediate))}
    return {index for index, leaf in enumerate(leaves) if leaf.variable in passing}


def training_state(tree: Any) -> list[Leaf]:
    leaves = flatten(tree)[0]
    dropped = recomputed(leaves)
    return [leaf for index, leaf in enumerate(leaves) if index not in dropped]


def has_linen_layout(checkpoint: _core.Checkpoint) -> bool:
    return any(path[:2] == ("params", "params") and path[-1] != "value" for path, *_ in checkpoint.leaves())


def as_saved(tree: Any, run_has_linen_layout: bool) -> list[Leaf]:
    """Returns the leaves as a manager stores them. Stock Orbax finds plain NNX state by its own paths."""
    leaves = flatten(tree)[0]
    if not any(leaf.variable for leaf in leaves):
        return leaves
    # Many a model has a `decoder` with `layers`.
    is_maxtexts = any({"token_embedder", "decoder_norm"} & set(leaf.path) for leaf in leaves)
    is_maxtexts = (
        is_maxtexts and described((leaf.path, type_of(leaf)) for leaf in leaves).holds_maxtext_model()
    )
    return in_linen_layout(training_state(tree)) if is_maxtexts or run_has_linen_layout else leaves


def in_linen_layout(leaves: list[Leaf]) -> list[Leaf]:
    if not any(leaf.variable for leaf in leaves):
        return leaves
    from flax import nnx

    roots = {leaf.raw_path[:1] for leaf in leaves if leaf.variable}
    if ("model",) in roots and roots <= {("model",), ("optimizer",)}:
        model: Path = ("model",)
    elif all(leaf.variable for leaf in leaves) and not any(
        _core.is_optimizer_state(leaf.path) for leaf in leaves
    ):
        model = ()
    else:
        return leaves

    def is_param(leaf: Leaf) -> bool:
        return leaf.variable is not None and issubclass(leaf.variable, nnx.Param)

    params = {leaf.raw_path[len(model) :] for leaf in leaves if is_param(leaf)}
    taken = {leaf.path[0] for leaf in leaves if not leaf.variable}
    if taken & {"params", "opt_state", "nnx_aux"}:
        return leaves
    placed = []
    for leaf in leaves:
        inner = _inside(leaf)
        if leaf.variable is None or (leaf.raw_path == ("optimizer", "step") and "step" in taken):
            placed.append(leaf)
        elif leaf.raw_path == ("optimizer", "step"):
            placed.append(replace(leaf, path=("step",), value=_as_int32(leaf.value)))
        elif model and leaf.raw_path[0] == "optimizer":
            placed.append(replace(leaf, path=(*_optimizer_path(leaf.raw_path[1:], params), *inner)))
        else:
            root = ("params", "params") if is_param(leaf) else ("nnx_aux", "model")
            placed.append(replace(leaf, path=(*root, *_module_path(leaf.raw_path[len(model) :]), *inner)))
    return placed + gaps(placed)


def in_adapter_layout(leaves: list[Leaf]) -> list[Leaf]:
    """Converts the Linen layout to the one that lora_restore_path reads, with the model at the root."""
    roots = (("params", "params"), ("nnx_aux", "model"))
    inside = {leaf.path[2:3] for leaf in leaves if leaf.path[:2] in roots}
    if inside & {(), ("params",), *(leaf.path[:1] for leaf in leaves)}:
        return leaves
    return [
        replace(leaf, path=(*leaf.path[2:], *["value"] * (leaf.path[-1] != "value")))
        if leaf.path[:2] in roots
        else leaf
        for leaf in leaves
    ]


def _inside(leaf: Leaf) -> Path:
    """Returns the leaf's keys within a variable whose value is a tree."""
    return leaf.path[len(leaf.raw_path) + 1 :]


def _as_int32(step: Any) -> Any:
    return step if is_abstract(step) else np.asarray(step).astype(np.int32)


def _module_path(keys: Path) -> Path:
    """Spells the modules of a list as Linen does: layers_0, layers_1."""
    path: list[str] = []
    for key in keys:
        if isinstance(key, int) and path:
            path[-1] += f"_{key}"
        else:
            path.append(str(key))
    return tuple(path)


def _optimizer_path(keys: Path, params: set[Path]) -> Path:
    """Keeps integer keys, which index optax's tuples, and puts the moments in Linen's collection."""
    start = next((i for i in range(1, len(keys)) if keys[i:] in params), None)
    return keys if start is None else (*keys[:start], "params", *_module_path(keys[start:]))


def gaps(leaves: list[Leaf]) -> list[Leaf]:
    """Returns placeholders for the empty optax states that NNX drops, since a list cannot have holes."""
    levels = {
        leaf.path[: i + 1] for leaf in leaves for i, key in enumerate(leaf.path) if isinstance(key, int)
    }
    holes = {(*level[:-1], index) for level in levels for index in range(int(level[-1]))} - levels
    return [Leaf(path, None, "None") for path in sorted(holes, key=str)]
