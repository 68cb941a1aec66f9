"""The one way from an opened checkpoint to the caller's tree."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorferry import _core
from tensorferry._arrays import NUMBERS, Type, describe, is_abstract, is_jax, type_of
from tensorferry._errors import Error
from tensorferry._linen import in_adapter_layout, in_linen_layout
from tensorferry._read import Reader
from tensorferry._tree import EMPTY, Leaf, flatten, name_of, nest

logger = logging.getLogger("tensorferry")


@dataclass
class Wish:
    """What the caller wants restored, and how."""

    target: Any
    partial: bool
    init: Callable[[], Any] | None
    model: _core.ModelOptions
    resources: _core.Resources
    # Given a checkpoint and `weights_only`, the leaves to restore. All that is not restored stays as it is.
    choose: Callable[[_core.Checkpoint, bool], list[int]] | None = None


def report(notes: Iterable[str]) -> None:
    for note in notes:
        logger.warning("%s", note)


class Restoring:
    """A checkpoint that has been found to fit `leaves`. No data has been read."""

    def __init__(
        self, checkpoint: _core.Checkpoint, leaves: list[Leaf], wish: Wish, weights_only: bool
    ) -> None:
        wanted = _core.Tree()
        self._leaves = leaves
        self._types = [describe(wanted, leaf) for leaf in _as_saved(leaves, checkpoint)]
        self._adapted = checkpoint.adapted(wanted, wish.partial, weights_only, wish.model)
        self._reader = Reader(self._adapted, wish.resources)
        self.present = [index for index, (_, kind, *_) in enumerate(self._reader.leaves) if kind != "None"]

    def read(self, indices: list[int]) -> dict[int, Any]:
        results = {i: _request(self._reader, i, self._leaves[i].value, self._types[i]) for i in indices}
        self._reader.finish()
        return {index: result() for index, result in results.items()}

    @property
    def notes(self) -> list[str]:
        return self._adapted.notes + self._reader.notes


def restore_from(
    checkpoint: _core.Checkpoint, wish: Wish, weights_only: bool = False
) -> tuple[Any, list[str]]:
    """The tree, and notes on every adaptation."""
    if wish.target is None:
        return _as_stored(checkpoint, wish.resources)
    leaves, build = flatten(wish.target)
    leaves = [leaf for leaf in leaves if not leaf.empty]
    if wish.choose:
        chosen = wish.choose(checkpoint, weights_only)
        restoring = Restoring(checkpoint, [leaves[index] for index in chosen], wish, weights_only)
        values = {chosen[index]: value for index, value in restoring.read(restoring.present).items()}
    else:
        restoring = Restoring(checkpoint, leaves, wish, weights_only)
        values = initial_values(leaves, sorted(set(range(len(leaves))) - set(restoring.present)), wish.init)
        values |= restoring.read(restoring.present)
    return build(values.get(index, leaf.value) for index, leaf in enumerate(leaves)), restoring.notes


def _as_saved(leaves: list[Leaf], checkpoint: _core.Checkpoint) -> list[Leaf]:
    """With the paths that a manager gives them, if all those are stored: exact paths are never ambiguous."""
    stored = {path for path, *_ in checkpoint.leaves()}
    linen = in_linen_layout(leaves)[: len(leaves)]
    for saved in (linen, in_adapter_layout(linen)):
        if all(leaf.path in stored for leaf in saved):
            return [replace(leaf, path=other.path) for leaf, other in zip(leaves, saved, strict=True)]
    return leaves


def _as_stored(checkpoint: _core.Checkpoint, resources: _core.Resources) -> tuple[Any, list[str]]:
    surveyed = checkpoint.survey()
    reader = Reader(checkpoint, resources)
    arrays = {index: reader.on_host(index, leaf[3]) for index, leaf in enumerate(reader.leaves) if leaf[3]}
    reader.finish()

    def value_of(index: int, kind: str, text: str) -> Any:
        if index not in arrays:
            return text if kind == "string" else EMPTY[kind]()
        array = arrays[index]()
        if kind == "key":
            return _key_if_possible(array, text)
        is_pythons = kind == "scalar" and array.dtype in (bool, np.int64, np.float64, np.complex128)
        return array.item() if is_pythons else array[()] if kind == "scalar" else array

    leaves = enumerate(reader.leaves)
    return nest((path, value_of(index, kind, text)) for index, (path, kind, text, *_) in leaves), surveyed


def _key_if_possible(data: Any, generator: str) -> Any:
    try:
        import jax
    except ImportError:
        return data
    return jax.random.wrap_key_data(data, impl=generator)


def _request(reader: Reader, index: int, like: Any, kind: Type) -> Callable[[], Any]:
    _, _, text, stored_dtype, _ = reader.leaves[index]
    if kind.kind == "string":
        return lambda: text
    if kind.kind == "scalar":
        # A counter that starts as Python's 0 is often an array by the time it is saved, and the reverse.
        is_pythons = type(like) in NUMBERS
        number = reader.on_host(index, stored_dtype if is_pythons else kind.dtype)
        return lambda: number().item() if is_pythons else number()[()]
    if not is_jax(like):
        return reader.on_host(index, kind.dtype)
    import jax

    array = reader.on_devices(index, kind.dtype, sharding_of(like))
    return (lambda: jax.random.wrap_key_data(array(), impl=kind.text)) if kind.kind == "key" else array


def sharding_of(like: Any) -> Any:
    """None where the target does not pin a device, and a jitted function may move the array."""
    import jax

    if not is_jax(like):
        return None
    sharding = like.sharding
    if isinstance(sharding, jax.sharding.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.AbstractMesh
    ):
        mesh = jax.sharding.get_mesh()
        if sharding.mesh.empty:
            return None
        if mesh.empty:
            raise Error("the target is sharded over an abstract mesh: restore it inside jax.set_mesh(mesh)")
        return jax.sharding.NamedSharding(mesh, sharding.spec)
    return sharding if is_abstract(like) or like.committed else None


def initial_values(leaves: list[Leaf], indices: list[int], init: Callable[[], Any] | None) -> dict[int, Any]:
    """For leaves that are not restored: the target's own value, or else a new one."""
    values = {index: leaves[index].value for index in indices}
    abstract = [index for index in indices if is_abstract(values[index])]
    if not abstract:
        return values
    import jax

    def make() -> list[Any]:
        if init is None:
            return [_default_rng_state(leaves[index]) for index in abstract]
        made = {leaf.path: leaf.value for leaf in flatten(init())[0]}
        lacking = [leaves[index].path for index in abstract if leaves[index].path not in made]
        if lacking:
            raise Error(f"init() makes no {name_of(lacking[0])}: it must return a tree like the target")
        return [made[leaves[index].path] for index in abstract]

    # Under jit only what is asked for is computed, and it is made in its shards.
    made = jax.jit(make, out_shardings=[sharding_of(values[index]) for index in abstract])()
    return values | dict(zip(abstract, made, strict=True))


def _default_rng_state(leaf: Leaf) -> Any:
    import jax

    kind = type_of(leaf)
    if kind.kind == "key":
        return jax.numpy.broadcast_to(jax.random.key(0, impl=kind.text), leaf.value.shape)
    if any(str(key).endswith("rngs") for key in leaf.path):
        return jax.numpy.zeros(kind.shape, kind.dtype)
    raise Error(
        f"{name_of(leaf.path)} is not restored, and the target has no value for it, only the type "
        f"{kind.dtype}{list(kind.shape)}\n\nfix: pass init, the function that makes the state"
    )
