"""Takes over the save of a tree. Every tree handler of Orbax, in v0 and in v1, ends in one `async_save`."""

import asyncio
import concurrent.futures
import contextvars
import json
import threading
import weakref
from collections.abc import Callable
from typing import Any

import orbax.checkpoint as ocp

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._patch import find, replace
from tensorferry._process_group import (
    Channel,
    is_alone,
    members_of,
    new_channel,
    on_all_processes,
    process_index,
)
from tensorferry.orbax._item import DESCRIBE_SHARDING, TREE_METADATA, Item, item_of
from tensorferry.orbax._settings import settings
from tensorferry.orbax._stock import (
    SIDECAR,
    DeclinedError,
    folder_of,
    give_notice,
    if_orbax_fits,
    require_known,
    say_once,
    topic_of,
)

TREE_HANDLER = "orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler.BasePyTreeCheckpointHandler"
FINALIZER = "orbax.checkpoint._src.metadata.metadata_manager.MetadataManager"
V1_TREE_HANDLER = "orbax.checkpoint.v1.handlers.PyTreeHandler"

# v1 makes an item's folder only once somebody awaits this object, and does not pass it on to `async_save`.
_v1_folder: contextvars.ContextVar[Any] = contextvars.ContextVar("v1_folder", default=None)
# For each bucket that has been tried, this says why the engine cannot write to it, or is empty.
_bucket_faults: dict[str, str] = {}
# The items of a step start one after the other, or two processes could wait for each other in different ones.
_turns: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = weakref.WeakValueDictionary()


def install() -> None:
    with if_orbax_fits("saving"):
        find(f"{TREE_METADATA}.build")
        find(DESCRIBE_SHARDING)
        find("orbax.checkpoint.future.CommitFutureAwaitingContractedSignals")
        replace(FINALIZER, finalize_async)
        replace(V1_TREE_HANDLER, save)
        replace(TREE_HANDLER, __init__, async_save)


def __init__(self: Any, multiprocessing_options: Any, proceed: Callable[[], None]) -> None:
    proceed()
    self._tensorferry_processes = multiprocessing_options.active_processes


async def save(directory: Any, proceed: Callable[[], Any]) -> Any:
    token = _v1_folder.set(directory)
    try:
        return await proceed()
    finally:
        _v1_folder.reset(token)


async def async_save(
    self: Any, directory: Any, args: Any, unknown: list[str], proceed: Callable[[], Any]
) -> Any:
    try:
        require_known(unknown)
        turn = _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with turn:
            finishing = await _Start(self, directory).save(args)
    except DeclinedError as error:
        declined = error
    else:
        return [finishing] if finishing else await proceed()
    # What Orbax refuses too needs no notice.
    futures = await proceed()
    give_notice("this save", declined.problem, topic_of(declined))
    return futures


async def finalize_async(directory: Any, proceed: Callable[[], Any]) -> None:
    """Orbax merges and compares what each process has written. The engine has written one database."""
    if not (directory / SIDECAR).exists() or any(directory.glob("ocdbt.process_*")):
        await proceed()


class _Start:
    """The part of one item's save that the training loop waits for."""

    def __init__(self, handler: Any, directory: Any) -> None:
        self._handler, self._directory, self._folder = handler, directory, folder_of(directory)
        if not is_alone() and not hasattr(handler, "_tensorferry_processes"):
            raise DeclinedError("its handler was made before tensorferry.orbax.install() was called")
        processes = getattr(handler, "_tensorferry_processes", None)
        self._members = None if is_alone() or not processes else members_of(list(processes))
        self._channel = new_channel(self._members)
        self._bucket = "/".join(self._folder.split("/")[:3]) if "://" in self._folder else ""

    async def save(self, args: Any) -> "_Finishing | None":
        """Returns None, or raises DeclinedError, in all processes alike."""
        item, is_new_bucket = self._agree(args)
        if item is None:
            return None
        # Orbax signals to every process when the folder has been made.
        created = ocp.future.CommitFutureAwaitingContractedSignals(_returning(self._folder))
        if is_new_bucket:
            await self._try_bucket(created)
        item_save = _core.start_item_save(
            item.tree,
            created.result,
            item.files,
            *settings.model_of(self._folder, item.tree),
            settings.compress or (None if item.may_compress else "none"),
            item.zarr,
            item.ocdbt,
            settings.resources,
            settings.staging_bytes,
            item.most_staging_bytes,
            self._channel,
            process_index(self._channel, self._members),
        )
        try:
            if blocking := item_save.stage():
                say_once("blocking", blocking)
            if _v1_folder.get() and _in_any(self._channel, blocking is not None):
                await _v1_folder.get().await_creation()
            item_save.release()
        except BaseException:
            # The other processes learn of it in the save's next round.
            _Finishing(item_save, is_cancelled=True)
            raise
        return _Finishing(item_save)

    def _agree(self, args: Any) -> tuple[Item | None, bool]:
        """Also returns whether some process has yet to try the bucket."""
        item, declined = None, None
        reason = _bucket_faults.get(self._bucket, "")
        with on_all_processes(self._channel, begins_call=True):
            try:
                item = None if reason else item_of(self._handler, self._directory, args, self._members)
            except DeclinedError as error:
                declined, reason = error, error.problem
        is_new_bucket = bool(self._bucket) and self._bucket not in _bucket_faults
        own = json.dumps([self._directory.name, reason, item.digest if item else "", is_new_bucket]).encode()
        verdict = self._channel.decide(own, _combined) if self._channel else own
        _, reason, _, is_new_bucket = json.loads(verdict)
        if reason:
            raise declined or DeclinedError(reason)
        return item, is_new_bucket

    async def _try_bucket(self, created: Any) -> None:
        """Orbax may be able to write where the engine cannot, and a staged save cannot go back to it."""
        if _v1_folder.get():
            await _v1_folder.get().await_creation()
        created.result()
        try:
            with on_all_processes(self._channel):
                if not self._channel or self._channel.rank == 0:
                    _core.require_writable(self._folder)
        except Error as error:
            _bucket_faults[self._bucket] = f"it cannot write to {self._bucket}: {error.problem}"
            raise DeclinedError(_bucket_faults[self._bucket]) from error
        _bucket_faults[self._bucket] = ""


async def _returning(folder: str) -> str:
    return folder


def _combined(messages: list[bytes]) -> bytes:
    names, reasons, digests, new_buckets = zip(*map(json.loads, messages), strict=True)
    reason = max(reasons)
    if len(set(names)) > 1:
        reason = "the processes save their items in different orders"
    elif not reason and len(set(digests)) > 1:
        reason = "the trees of the processes differ in a key, a type or a shape"
    return json.dumps([names[0], reason, digests[0], any(new_buckets)]).encode()


def _in_any(channel: Channel | None, holds: bool) -> bool:
    return channel.decide(b"%d" % holds, max) == b"1" if channel else holds


class _Finishing:
    """Writes a staged item in the background. It is a future as Orbax knows them."""

    def __init__(self, item_save: _core.ItemSave, is_cancelled: bool = False) -> None:
        self._save, self._is_cancelled = item_save, False
        self._outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        if is_cancelled:
            self.cancel()
        threading.Thread(target=self._finish, name="tensorferry_save", daemon=False).start()

    def _finish(self) -> None:
        try:
            self._save.finish()
        except BaseException as error:
            self._outcome.set_exception(concurrent.futures.CancelledError() if self._is_cancelled else error)
        else:
            self._outcome.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        self._outcome.result(timeout)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._save.cancel()
