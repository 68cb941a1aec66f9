"""Converts a tree in memory, which may be sharded over the devices and the processes of a job."""

import collections
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorferry import _core
from tensorferry._adapter import Record, adapter_of, record_of, sums_in, uses_of, with_record
from tensorferry._combining import prepare_combining
from tensorferry._errors import Error, MismatchError, Routine, report
from tensorferry._fingerprint import Fingerprint
from tensorferry._linen import training_state
from tensorferry._options import metadata_json
from tensorferry._process_group import Channel, members_of, new_channel, on_all_processes, process_index
from tensorferry._quantized import quantized_in
from tensorferry._shards import borrow
from tensorferry._tree import Leaf, flatten, flatten_values, name_of

Weight: TypeAlias = tuple[str, NDArray[Any]]


class Call(NamedTuple):
    tree: Any
    lora: Any
    processes: Sequence[int] | None
    words: Callable[[], list[str]]  # checks the other arguments, and returns them as a command line
    to: str | None


def convert_tree(call: Call) -> dict[str, Any]:
    members = members_of(call.processes)
    channel = new_channel(members)
    with _reading(_jax_arrays(call.tree), channel):
        return dict(json.loads(_core.convert_tree(*_hand_over(call, members, channel))))


def stream_weights(call: Call) -> Generator[Weight, None, None]:
    """Makes the checks and takes hold of the arrays at once, and not only when the first weight is wanted."""
    members, arrays = members_of(call.processes), _jax_arrays(call.tree)
    channel = None if all(leaf.value.is_fully_addressable for leaf in arrays) else new_channel(members)
    with _reading(arrays, channel):
        weights = _core.HfWeights(*_hand_over(call, members, channel))
    reasons = collections.Counter(reason for _, reason in weights.left_out())
    left_out = [f"left out {count} of the leaves: {reason}" for reason, count in reasons.items()]
    report([*weights.warnings, *map(Routine, weights.notes + left_out)])
    steps = _steps(weights, arrays, channel)
    next(steps)
    return steps


def _steps(
    weights: _core.HfWeights, arrays: list[Leaf], channel: Channel | None
) -> Generator[Any, None, None]:
    """Yields None first, since a generator that has not begun does not notice that it is dropped."""
    with _reading(arrays, channel):
        yield None
        for index in range(len(weights)):
            yield _as_weight(*weights.read(index))


def _as_weight(name: str, dtype: str, shape: tuple[int, ...], data: memoryview) -> Weight:
    return name, np.frombuffer(data, dtype).reshape(shape)


def _hand_over(
    call: Call, members: list[int] | None, channel: Channel | None
) -> tuple[_core.Tree, str, _core.TreeHolders, list[str]]:
    """Returns the arguments for the extension."""
    with on_all_processes(channel, begins_call=True):
        words = call.words()
        record = call.lora if call.lora is None or isinstance(call.lora, Mapping) else record_of(call.lora)
        if call.to in ("orbax", "safetensors"):
            leaves = flatten(call.tree)[0]
        elif record and record.get("lora_weight_qtype"):
            # QLoRA's base is quantized in the tree, so a merge reads it from where the record says.
            leaves = adapter_of(call.tree)
            if call.to != "peft":
                _require_recorded_base(call.tree, dict(record))
            words[1:1] = [] if call.to else ["--to=hf"]
        else:
            leaves = training_state(call.tree)
            if record:
                adapter_of(call.tree)  # It raises if there are no factors.
        if not any(leaf.path for leaf in leaves):
            if not leaves or leaves[0].empty in ("dict", "list", "tuple"):
                raise Error("there is nothing to convert: the tree has no leaves")
            raise TypeError(f"the source is a tree of arrays, not a {type(call.tree).__name__}")
        held = borrow(leaves, members)
        metadata = metadata_json(with_record(None, record))
        if channel and (jax := sys.modules.get("jax")):
            # On the CPU, a collective of ours must not overtake one of the step that makes these arrays.
            jax.block_until_ready([leaf.value for leaf in leaves])
    prepare = functools.partial(prepare_combining, tuple(members or ()))
    return held, metadata, _core.TreeHolders(channel, process_index(channel, members), prepare), words


def _require_recorded_base(tree: Any, record: Record) -> None:
    """Compares the weights that are not quantized with the record, since a merge would drop their changes."""
    recorded = sums_in(record)
    if not recorded:
        raise Error(
            "the tree's base is quantized, and a LoraRule does not say where its original is",
            fix='pass lora=loaded.lora, from load_state; or export the adapter alone, with to="peft"',
        )
    leaves = flatten_values(tree)[0]
    weights = [index for index, use in enumerate(uses_of(leaves)) if use == "weight"]
    quantized = quantized_in(leaves, weights)
    parts = {index for array in quantized for index in array.parts}
    mixed = {_core.weight_kind(array.weight.path) for array in quantized}
    plain = [leaves[index] for index in weights if index not in parts]
    fingerprint = Fingerprint(plain + [array.weight for array in quantized])
    for leaf in plain:
        if _core.weight_kind(leaf.path) not in mixed:
            fingerprint.add(leaf.path, leaf.value)
    sums = fingerprint.as_fields()["sums"]
    if changed := [kind for kind, total in sums.items() if recorded.get(kind, total) != total]:
        raise MismatchError(
            f"the tree's {ascii(', '.join(changed[:4]))[1:-1]} differ from the base that lora records",
            "the job trains more than the factors, and a merge into that base would drop those changes.",
        )


def _jax_arrays(tree: Any) -> list[Leaf]:
    if (jax := sys.modules.get("jax")) is None:
        return []
    arrays = [leaf for leaf in flatten(tree)[0] if isinstance(leaf.value, jax.Array)]
    return [leaf for leaf in arrays if not isinstance(leaf.value, jax.core.Tracer)]


@contextlib.contextmanager
def _reading(arrays: list[Leaf], channel: Channel | None) -> Iterator[None]:
    """Names an array that is donated meanwhile, and keeps the other processes from waiting for this one."""
    try:
        yield
    except Error:
        raise  # All processes have it.
    except BaseException as error:
        if channel:
            channel.abandon()
        if isinstance(error, RuntimeError) and (gone := [leaf for leaf in arrays if leaf.value.is_deleted()]):
            raise Error(
                f"{name_of(gone[0].path)} was deleted or donated while it was being read",
                fix="take all the weights before the next step that donates them",
            ) from error
        raise
