"""Initializes the leaves that are not restored."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensorferry._arrays import described, type_of
from tensorferry._devices import place_of
from tensorferry._errors import Error
from tensorferry._tree import Leaf, flatten, flatten_values, is_abstract, name_of

Init: TypeAlias = Callable[[], Any]


def initialised(tree: Any, init: Init | None) -> Any:
    leaves, build = flatten_values(tree)
    return build(completed(leaves, {}, init))


def completed(leaves: list[Leaf], restored: dict[int, Any], init: Init | None) -> list[Any]:
    """Returns each leaf's restored value, or else its own, or a new one if its own is abstract."""
    values = [restored.get(index, leaf.value) for index, leaf in enumerate(leaves)]
    abstract = [index for index, value in enumerate(values) if is_abstract(value)]
    if not abstract:
        return values
    import jax

    def make() -> list[Any]:
        if init is None:
            require_defaults(leaves[index] for index in abstract)
            return [_default_rng_state(leaves[index]) for index in abstract]
        made = {leaf.path: leaf.value for leaf in flatten(init())[0]}
        lacking = [leaves[index].path for index in abstract if leaves[index].path not in made]
        if lacking:
            raise Error(f"init() makes no {name_of(lacking[0])}: it must return a tree like the target")
        return [made[leaves[index].path] for index in abstract]

    # Under jit only the requested leaves are computed, and they are created already sharded.
    made = jax.jit(make, out_shardings=[place_of(values[index]) for index in abstract])()
    for index, value in zip(abstract, made, strict=True):
        values[index] = value
    return values


def require_defaults(leaves: Iterable[Leaf]) -> None:
    """Raises for an abstract leaf that is not RNG state, which is all that can be made without `init`."""
    for leaf in leaves:
        kind = type_of(leaf)
        if is_abstract(leaf.value) and described([(leaf.path, kind)]).uses() != ["random"]:
            raise Error(
                f"{name_of(leaf.path)} is not restored, and the target has no value for it, only the type "
                f"{kind.dtype}{list(kind.shape)}",
                fix="pass init, the function that makes the state",
            )


def _default_rng_state(leaf: Leaf) -> Any:
    import jax

    kind = type_of(leaf)
    if kind.kind == "key":
        return jax.numpy.broadcast_to(jax.random.key(0, impl=kind.text), leaf.value.shape)
    return jax.numpy.zeros(kind.shape, kind.dtype)
