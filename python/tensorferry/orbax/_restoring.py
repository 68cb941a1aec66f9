"""Takes over the reading of arrays, which v0 and v1 both ask of Orbax's type handlers.

Orbax has by then matched the target with the stored tree, and applied a partial restore or transformations.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from tensorferry import _core
from tensorferry._arrays import Shape, Type, type_of
from tensorferry._devices import layout_of
from tensorferry._errors import DamagedError, Error, report
from tensorferry._exchange import exchanged
from tensorferry._patch import replace
from tensorferry._process_group import is_on_all_processes, new_channel, on_all_processes
from tensorferry._read import Reader
from tensorferry._restore import as_key
from tensorferry._tree import Leaf, stored_name
from tensorferry.orbax._saving import V1_TREE_HANDLER
from tensorferry.orbax._settings import settings
from tensorferry.orbax._stock import (
    SIDECAR,
    DeclinedError,
    ForeignItemError,
    declining_on_drift,
    folder_of,
    give_notice,
    if_orbax_fits,
    require_known,
    require_plain,
    topic_of,
)

# This is set while every process of the job restores, and its main thread waits for that.
_whole_job_waits = contextvars.ContextVar("whole_job_waits", default=False)


class _Stored:
    """An opened item, with its arrays by their stored names."""

    def __init__(self, directory: Any) -> None:
        self.directory, folder = directory, folder_of(directory)
        try:
            self.checkpoint = _core.open_tree(folder)
        except Error as error:
            # Orbax may have written more than the engine can open, and may need only a part of it.
            if isinstance(error, DamagedError) and (directory / SIDECAR).exists():
                fix = error.fix or f"if you have changed the item on purpose, delete its {SIDECAR}"
                raise DamagedError(error.problem, error.cause, fix) from None
            raise ForeignItemError(error.problem) from error
        self.arrays = {
            stored_name(leaf[0]): (index, Type(*leaf[1:]))
            for index, leaf in enumerate(self.checkpoint.leaves())
            if leaf[3]
        }


# One restore calls a handler for each type of leaf. All of its calls have one limiter, which then goes away.
_opened: weakref.WeakKeyDictionary[Any, _Stored] = weakref.WeakKeyDictionary()


class _Request(NamedTuple):
    stored_index: int
    dtype: str
    shape: Shape


def install() -> None:
    with if_orbax_fits("restoring"):
        replace(V1_TREE_HANDLER, load)
        replace("orbax.checkpoint.Checkpointer", restore)
        for handler in ("NumpyHandler", "ArrayHandler", "SingleReplicaArrayHandler"):
            replace(f"orbax.checkpoint.type_handlers.{handler}", deserialize)


@contextlib.contextmanager
def _restoring_on(processes: object) -> Iterator[None]:
    """`processes` are Orbax's active ones, which is None for all."""
    token = _whole_job_waits.set(processes is None and threading.current_thread() is threading.main_thread())
    try:
        yield
    finally:
        _whole_job_waits.reset(token)


def restore(self: Any, proceed: Callable[[], Any]) -> Any:
    with _restoring_on(getattr(self, "_active_processes", ())):
        return proceed()


async def load(self: Any, proceed: Callable[[], Any]) -> Awaitable[Any]:
    async def loaded(loading: Awaitable[Any]) -> Any:
        options = getattr(self, "_multiprocessing_options", None)
        # v1's handler may run on a helper thread of a Checkpointer's restore.
        is_known = _whole_job_waits.get()
        with (
            contextlib.nullcontext() if is_known else _restoring_on(getattr(options, "active_processes", ()))
        ):
            return await loading

    return loaded(await proceed())


async def deserialize(
    self: Any,
    infos: Sequence[Any],
    args: Sequence[Any] | None,
    unknown: list[str],
    proceed: Callable[[], Any],
) -> Any:
    is_for_devices = isinstance(self, ocp.type_handlers.ArrayHandler)
    if not infos or (len(args) != len(infos) if args is not None else is_for_devices):
        return await proceed()
    args = args or [ocp.RestoreArgs()] * len(infos)
    try:
        require_known(unknown)
        require_plain(self)
        for info in infos:
            await info.await_path_creation()
        folder_of(infos[0].parent_dir)
        places = await _places(self, infos, args) if is_for_devices else [None] * len(infos)
        if not (is_for_devices and None in places):
            return _read(self, infos, args, places)
    except Error as error:
        if error.kind not in ("invalid", "mismatch") and not _may_lack_chunks(error, infos[0]):
            raise
        declined = error
    else:
        return await proceed()
    # What Orbax refuses too needs no notice.
    values = await proceed()
    give_notice("this restore", declined.problem, topic_of(declined))
    return values


def _may_lack_chunks(error: Error, info: Any) -> bool:
    """Returns whether the caller has asked for zeros in the place of the missing chunks of a stock item.

    A restore with transformations sets that flag unasked, and has no keypath.
    """
    is_asked = not info.raise_array_data_missing_error and info.keypath is not None
    return isinstance(error, DamagedError) and is_asked and not (info.parent_dir / SIDECAR).exists()


async def _places(handler: Any, infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Returns each array's sharding or format. It is None where stock Orbax has none either, and refuses."""
    places = [
        jax.sharding.NamedSharding(arg.mesh, arg.mesh_axes)
        if getattr(arg, "mesh", None) is not None and arg.mesh_axes is not None
        else getattr(arg, "sharding", None)
        for arg in args
    ]
    if unplaced := [index for index, place in enumerate(places) if place is None]:
        for index, stored in zip(unplaced, await handler.metadata([infos[i] for i in unplaced]), strict=True):
            places[index] = stored.sharding
    return [
        place.to_jax_sharding() if isinstance(place, ocp.metadata.ShardingMetadata) else place
        for place in places
    ]


def _read(handler: Any, infos: Sequence[Any], args: Sequence[Any], places: list[Any]) -> list[Any]:
    channel = new_channel() if _divides_reading(handler, places) else None
    with on_all_processes(channel, begins_call=True), declining_on_drift():
        stored = _stored(infos)
        requests = [_request(stored, *each) for each in zip(infos, args, places, strict=True)]
        source = stored.checkpoint.provenance.get("save_id") or stored.checkpoint.path
        checkpoint = _core.requested_leaves(stored.checkpoint, list(requests))
        reader = Reader(checkpoint, settings.resources, channel is not None, source)
        for index, (request, place) in enumerate(zip(requests, places, strict=True)):
            if place is None:
                reader.on_host(index, request.dtype)
            else:
                reader.on_devices(index, request.dtype, *_sharding_and_layout(request, place))
        values = reader.take()
        # A handler without this store neither writes nor reads the generator of a key.
        if getattr(handler, "_array_metadata_store", None):
            values = {index: as_key(value, reader.types[index]) for index, value in values.items()}
    values = exchanged(values, channel, settings.resources.budget)
    report(reader.notes)
    return [values[index] for index in range(len(infos))]


def _divides_reading(handler: Any, places: list[Any]) -> bool:
    """The replicas exchange their shares in a collective, which must not meet those of a training step."""
    is_safe = _whole_job_waits.get() or isinstance(handler, ocp.type_handlers.SingleReplicaArrayHandler)
    shardings = {getattr(place, "sharding", place) for place in places if place is not None}
    return is_safe and any(_is_concrete(each) and is_on_all_processes(each) for each in shardings)


def _stored(infos: Sequence[Any]) -> _Stored:
    directory, limiter = infos[0].parent_dir, infos[0].byte_limiter
    if any(info.parent_dir is not directory and info.parent_dir != directory for info in infos):
        raise DeclinedError("the arrays are in several folders")
    if limiter is None:
        return _Stored(directory)
    if limiter not in _opened or _opened[limiter].directory != directory:
        _opened[limiter] = _Stored(directory)
    return _opened[limiter]


def _request(stored: _Stored, info: Any, arg: Any, place: Any) -> _Request:
    if info.name not in stored.arrays:
        raise DeclinedError(f"the item's metadata lists no array {info.name!a}")
    index, kind = stored.arrays[info.name]
    shape = getattr(arg, "global_shape", None) if place is not None else None
    if arg.dtype is not None and jax.dtypes.issubdtype(arg.dtype, jax.dtypes.prng_key):
        key = type_of(Leaf((), jax.ShapeDtypeStruct(shape or (), arg.dtype)))
        dtype, shape = np.dtype(kind.dtype), None if shape is None else key.shape
    else:
        dtype = np.dtype(kind.dtype if arg.dtype is None else arg.dtype)
    shape = kind.shape if shape is None else tuple(shape)
    if shape != kind.shape and (getattr(arg, "strict", True) or len(shape) != len(kind.shape)):
        raise DeclinedError(f"{info.name!a} has the shape {kind.shape}, and {shape} was asked for")
    return _Request(index, (dtype if place is None else jax.dtypes.canonicalize_dtype(dtype)).name, shape)


def _sharding_and_layout(request: _Request, place: Any) -> tuple[Any, Any]:
    sharding = getattr(place, "sharding", place)
    if not _is_concrete(sharding):
        raise DeclinedError("an array's sharding names no devices")
    if sharding is place:
        return sharding, None
    return sharding, layout_of(jax.ShapeDtypeStruct(request.shape, request.dtype, sharding=place), sharding)


def _is_concrete(sharding: Any) -> bool:
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return isinstance(sharding, jax.sharding.Sharding) and not is_abstract
