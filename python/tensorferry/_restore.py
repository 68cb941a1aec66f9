"""Restores an opened checkpoint into the caller's tree. Every restore goes through here."""

import bisect
import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorferry import _core
from tensorferry._arrays import NUMBERS, Type, described_compactly, type_of
from tensorferry._devices import layout_of, sharding_of
from tensorferry._errors import FIXES, Routine
from tensorferry._exchange import Incomplete, exchanged
from tensorferry._initial import Init, completed, require_defaults
from tensorferry._linen import in_adapter_layout, in_linen_layout, recomputed
from tensorferry._process_group import Channel
from tensorferry._read import Reader
from tensorferry._tree import EMPTY, Leaf, Path, flatten_values, is_jax, name_of, nest


@dataclass
class RestoreRequest:
    """What the caller wants restored, and how."""

    target: Any
    partial: bool
    init: Init | None
    model: _core.ModelOptions
    resources: _core.Resources
    channel: Channel | None = None  # with one, replicas in several processes divide the reading

    def __post_init__(self) -> None:
        self.leaves, self.build = flatten_values(self.target)
        self.wants_optimizer = any(_core.is_optimizer_state(leaf.path) for leaf in self.leaves)

    def read(
        self, checkpoint: _core.Checkpoint, weights_only: bool = False
    ) -> tuple[dict[int, Any], list[str]]:
        """Returns the checkpoint's values for `leaves`, keyed by index, and notes on every adaptation."""
        if self.target is None:
            notes = checkpoint.survey()
            return {0: nest(as_stored(checkpoint, self.resources))}, notes
        restoring = Restoring(checkpoint, self.leaves, self, weights_only)
        if self.init is None:
            require_defaults(self.leaves[index] for index in restoring.absent)
        return restoring.read(restoring.present), restoring.notes

    def tree_of(self, values: dict[int, Any]) -> Any:
        """Builds the tree. This may compute on all devices, so the processes agree on a checkpoint first."""
        values = self.exchanged(values)
        return values[0] if self.target is None else self.build(completed(self.leaves, values, self.init))

    def exchanged(self, values: dict[int, Any]) -> dict[int, Any]:
        """Completes what `Restoring.read` returned. All processes call it, once that has worked in all."""
        return exchanged(values, self.channel, self.resources.budget)


class Restoring:
    """A checkpoint that has been found to fit `leaves`. No data has been read."""

    def __init__(
        self, checkpoint: _core.Checkpoint, leaves: list[Leaf], request: RestoreRequest, weights_only: bool
    ) -> None:
        lacking = recomputed(leaves)
        if lacking:
            stored = {_core.unboxed(path) for path, *_ in checkpoint.leaves()}
            lacking = {index for index in lacking if _core.unboxed(leaves[index].path) not in stored}
        wanted = [index for index in range(len(leaves)) if index not in lacking]
        self._leaves = [leaves[index] for index in wanted]
        self._types = [type_of(leaf) for leaf in self._leaves]
        target = described_compactly(zip(_paths_as_saved(self._leaves, checkpoint), self._types, strict=True))
        adapted, warnings = checkpoint.adapted(
            target, request.partial, weights_only, FIXES["partial"], request.model, request.resources
        )
        # A manager's save is the same in every tier, wherever a process has found it.
        source = checkpoint.provenance.get("save_id") or checkpoint.path
        self._reader = Reader(adapted, request.resources, request.channel is not None, source)
        self.notes = self._reader.notes
        self.notes += [*warnings, *map(Routine, adapted.notes)]
        if lacking:
            first = name_of(leaves[min(lacking)].path)
            self.notes.append(
                Routine(f"caches and intermediates, left as initialised ({len(lacking)}), from {first} on")
            )
        self._wanted = wanted  # A leaf's place in this list is its index in the reader.
        unpaired = {
            index for index, found in zip(wanted, self._reader.types, strict=True) if found.kind == "None"
        }
        # These are indices of `leaves`, by whether the checkpoint has them.
        self.present = [index for index in wanted if index not in unpaired]
        self.absent = sorted(lacking | unpaired)

    def read(self, indices: list[int]) -> dict[int, Any]:
        """Runs no collective. The values are complete only after `RestoreRequest.exchanged`."""
        places = [bisect.bisect_left(self._wanted, index) for index in indices]
        for place in places:
            self._request(place, self._leaves[place].value, self._types[place])
        arrays = self._reader.take()
        return {
            index: self._value(place, arrays.get(place)) for index, place in zip(indices, places, strict=True)
        }

    def _request(self, place: int, like: Any, kind: Type) -> None:
        if is_jax(like):
            sharding = sharding_of(like)
            self._reader.on_devices(place, kind.dtype, sharding, layout_of(like, sharding))
        elif kind.dtype:
            # A counter that starts as Python's 0 is often an array by the time it is saved, and the reverse.
            self._reader.on_host(
                place, self._reader.types[place].dtype if type(like) in NUMBERS else kind.dtype
            )

    def _value(self, place: int, array: Any) -> Any:
        kind = self._types[place]
        if kind.kind == "string":
            return self._reader.types[place].text
        if kind.kind == "scalar":
            return array.item() if type(self._leaves[place].value) in NUMBERS else array[()]
        return as_key(array, kind)


def as_key(array: Any, kind: Type) -> Any:
    """Gives what a Reader has returned the type of a random key, if `kind` is one."""
    if kind.kind == "key" and isinstance(array, Incomplete):
        return replace(array, wrap=functools.partial(_key, generator=kind.text))
    return _key(array, kind.text) if kind.kind == "key" else array


def _paths_as_saved(leaves: list[Leaf], checkpoint: _core.Checkpoint) -> list[Path]:
    """Returns the leaves' paths as a manager saved them, if one did: exact paths are never ambiguous."""
    own = [leaf.path for leaf in leaves]
    linen = in_linen_layout(leaves)[: len(leaves)]
    spellings = [[leaf.path for leaf in saved] for saved in (linen, in_adapter_layout(linen))]
    if spellings == [own, own]:
        return own
    stored = {path for path, *_ in checkpoint.leaves()}
    return next((paths for paths in spellings if stored.issuperset(paths)), own)


def as_stored(checkpoint: _core.Checkpoint, resources: _core.Resources) -> list[tuple[Path, Any]]:
    reader = Reader(checkpoint, resources)
    for index, (*_, dtype, _) in enumerate(reader.types):
        if dtype:
            reader.on_host(index, dtype)
    arrays = reader.take()

    def value_of(kind: str, text: str, array: Any) -> Any:
        if array is None:
            return text if kind == "string" else EMPTY[kind]()
        if kind == "scalar":
            return array.item() if array.dtype in (bool, np.int64, np.float64, np.complex128) else array[()]
        return _key(array, text) if kind == "key" else array

    return [
        (path, value_of(kind, text, arrays.get(i)))
        for i, (path, kind, text, *_) in enumerate(checkpoint.leaves())
    ]


def _key(data: Any, generator: str) -> Any:
    """Returns a typed random key, or just its data if JAX is not installed."""
    try:
        import jax
    except ImportError:
        return data
    return jax.random.wrap_key_data(data, impl=generator)
