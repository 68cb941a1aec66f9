"""Flattens trees into leaves with Orbax's paths, and builds them again. JAX is used only if it is loaded."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorferry._errors import Error

# An integer is a position in a list or tuple. Every other key is a string, a dict's integer keys too.
Path: TypeAlias = tuple[str | int, ...]

PLAIN = (np.ndarray, np.generic, bool, int, float, complex, str)
EMPTY: dict[str, Callable[[], Any]] = {"None": lambda: None, "dict": dict, "list": list, "tuple": tuple}


@dataclass(slots=True)
class Leaf:
    path: Path
    value: Any
    empty: str = ""  # the kind of a leaf that has no value: a key of EMPTY
    variable: type | None = None  # the class of the NNX variable that holds it
    raw_path: Path = ()  # within NNX state, with its integer keys as they are


def name_of(path: Path) -> str:
    return ascii("/".join(map(str, path)))[1:-1] or "the tree"


def stored_name(path: Path) -> str:
    """Returns the name under which Orbax stores a leaf."""
    return ".".join(map(str, path))


def flatten(tree: Any) -> tuple[list[Leaf], Callable[[Iterable[Any]], Any]]:
    """Returns the leaves, and a function that rebuilds the tree from a value for each non-empty leaf."""
    leaves: list[Leaf] = []
    _visit(tree, (), leaves)
    # The tree is walked a second time, since a record of each node would take more memory than its leaves.
    return leaves, lambda values: _rebuilt(tree, iter(values))


def flatten_values(tree: Any) -> tuple[list[Leaf], Callable[[Iterable[Any]], Any]]:
    """Works like `flatten`, but omits the empty leaves."""
    leaves, build = flatten(tree)
    return [leaf for leaf in leaves if not leaf.empty], build


def is_abstract(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.ShapeDtypeStruct)


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, (jax.ShapeDtypeStruct, jax.Array))


def _visit(node: Any, path: Path, leaves: list[Leaf]) -> None:
    is_leaf = isinstance(node, PLAIN) or is_jax(node)
    if not is_leaf and _is_nnx(node):
        _visit_nnx(node, path, leaves)
    elif is_leaf or (parts := _children(node)) is None:
        leaves.append(Leaf(path, node))
    elif not parts[0]:
        kind = "dict" if isinstance(node, Mapping) else type(node).__name__
        leaves.append(Leaf(path, None, kind if kind in EMPTY else "None"))
    else:
        for key, child in parts[0]:
            _visit(child, (*path, key), leaves)


def _rebuilt(node: Any, values: Iterator[Any]) -> Any:
    is_leaf = isinstance(node, PLAIN) or is_jax(node)
    if not is_leaf and _is_nnx(node):
        return _rebuilt_nnx(node, values)
    if is_leaf or (parts := _children(node)) is None:
        return next(values)
    children, assemble = parts
    return assemble([_rebuilt(child, values) for _, child in children])


def _children(node: Any) -> tuple[list[tuple[str | int, Any]], Callable[[list[Any]], Any]] | None:
    if node is None:
        return [], lambda _: None
    if type(node) in (dict, OrderedDict, defaultdict):
        # Processes must agree on the order. The rebuilt dict has the caller's order again.
        keys = sorted(node, key=str)
        children: list[tuple[str | int, Any]] = [(str(key), node[key]) for key in keys]
        return children, lambda values: node | dict(zip(keys, values, strict=True))
    if type(node) in (list, tuple):
        return list(enumerate(node)), type(node)
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(zip(node._fields, node, strict=True)), lambda values: type(node)(*values)
    jax = sys.modules.get("jax")
    if jax is None:
        return None
    entries, treedef = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if entries and not entries[0][0]:
        return None
    return [(key_of(keys[0]), child) for keys, child in entries], treedef.unflatten


def key_of(key: Any) -> str | int:
    if hasattr(key, "idx"):
        return int(key.idx)
    return str(key.name if hasattr(key, "name") else key.key)


def _is_nnx(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.State | nnx.Pytree)


def _visit_nnx(node: Any, path: Path, leaves: list[Leaf]) -> None:
    for keys, variable in _split(node)[1]:
        first = len(leaves)
        _visit(variable, (*path, *map(str, keys)), leaves)
        for leaf in leaves[first:]:
            leaf.variable, leaf.raw_path = type(variable), (*path, *keys)


def _rebuilt_nnx(node: Any, values: Iterator[Any]) -> Any:
    from flax import nnx

    graph, variables = _split(node)
    filled = nnx.from_flat_state([(keys, _rebuilt(variable, values)) for keys, variable in variables])
    return filled if graph is None else nnx.merge(graph, filled)


def _split(node: Any) -> tuple[Any, Any]:
    """Returns an NNX object's graph, or None if it is only state, and its variables with their keys."""
    from flax import nnx

    graph, state = (None, node) if isinstance(node, nnx.State) else nnx.split(node)
    return graph, nnx.to_flat_state(state)


def nest(leaves: Iterable[tuple[Path, Any]]) -> Any:
    """Builds nested dicts and lists from the paths alone."""
    root: dict[Any, Any] = {}
    for path, value in leaves:
        node, key = root, None
        for next_key in path:
            node, key = node.setdefault(key, _Level()), next_key
            if not isinstance(node, _Level):
                raise Error(f"{name_of(path)} lies below another leaf")
        if key in node:
            raise Error(f"{name_of(path)} is both a leaf and a level above others")
        node[key] = value
    return _settle(root.get(None, _Level()))


class _Level(dict[Any, Any]):
    """Tells a level that is being built from a leaf that is an empty dict."""


def _settle(node: Any) -> Any:
    if not isinstance(node, _Level):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_settle(node[index]) for index in range(len(node))]
    return {key: _settle(child) for key, child in node.items()}
