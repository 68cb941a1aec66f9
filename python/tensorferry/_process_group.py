"""Lets the processes of a jax.distributed job exchange messages, from any thread and with no device."""

import collections
import contextlib
import json
import operator
import os
import struct
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorferry import _core
from tensorferry._devices import sharding_of
from tensorferry._errors import Error, error_of, fields_of, logger
from tensorferry._tree import Leaf, is_jax

# This is as long as a save of a very large state may take.
TIMEOUT_SECONDS = 3600
# At the start of a call, a process says after this long whom it waits for.
PATIENCE_SECONDS = 20
# A process that was interrupted leaves this and its number in the place of what the others wait for.
GONE = b"gone "
# A verdict begins with this, and with the list of the ranks that have a part of their own.
VERDICT = b"verdict "

_channels: collections.Counter[str] = collections.Counter()
_inherited_client: Any = None


class Channel:
    """Rounds of messages to a leader, each followed by its verdict, through JAX's coordination service.

    A round costs every process three or four requests, however large the job is and however long it waits.
    All processes make their channels in the same order, so the names agree.
    """

    def __init__(self, client: Any, name: str, members: Sequence[int], own: int) -> None:
        self.rank = members.index(own)
        self.size = len(members)
        self._client = client
        self._name = name
        self._members = members
        self._round = 0
        self._leader = 0
        self._deadline: float | None = None
        self._breakdown: tuple[str, ...] = ()

    def decide(
        self, message: bytes, judge: Callable[[list[bytes]], bytes], names_the_late: bool = False
    ) -> bytes:
        """Makes a whole round. Returns what `judge`, which must not raise, makes of all messages by rank."""
        messages = self.gather(message, 0, names_the_late)
        return self.scatter(judge(messages) if self.rank == 0 else None, {})[0]

    def gather(self, message: bytes, leader: int, names_the_late: bool = False) -> list[bytes]:
        """Returns all messages in the leader, and none elsewhere."""
        with self._in_step():
            self._round, self._leader = self._round + 1, leader
            self._deadline = time.monotonic() + PATIENCE_SECONDS if names_the_late else None
            # The leader's own message tells a process that waits that the leader is not the late one.
            if self.rank != leader or names_the_late:
                self._client.key_value_set_bytes(self._key(f"from/{self.rank}"), message)
            if self.rank != leader:
                if self._client.key_value_increment(self._key("count"), 1) == self.size - 1:
                    self._offer(self._key("all"), b"here")
                return []
            self._wait_for(self._key("all"))
            messages = self._messages() | {leader: message}
            # All have begun this round, so all have read the last verdict, which is in the same folder.
            self._client.key_value_delete(self._key(""))
            return [messages[rank] for rank in range(self.size)]

    def scatter(self, verdict: bytes | None, own: Mapping[int, bytes]) -> tuple[bytes, bytes]:
        """Returns the leader's verdict, and its part for this rank. The other processes pass None."""
        with self._in_step():
            key = self._key("verdict", ahead=1)
            if verdict is not None:
                others = sorted(own.keys() - {self.rank})
                for rank in others:
                    self._client.key_value_set_bytes(self._key(f"to/{rank}", ahead=1), own[rank])
                head = struct.pack(f"<I{len(others)}I", len(others), *others)
                if not self._offer(key, VERDICT + head + verdict):
                    self._wait_for(key)
                return verdict, own.get(self.rank, b"")
            found = self._wait_for(key).removeprefix(VERDICT)
            (count,) = struct.unpack_from("<I", found)
            has_part = self.rank in struct.unpack_from(f"<{count}I", found, 4)
            part = self._wait_for(self._key(f"to/{self.rank}", ahead=1), True) if has_part else b""
            return found[4 + 4 * count :], part

    def abandon(self) -> None:
        """Makes the next round of the other processes raise, so that they do not wait for this one."""
        if not self._breakdown:
            self._leave()

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """After an incomplete round the processes are out of step, and every call raises."""
        if self._breakdown:
            raise Error(*self._breakdown)
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                self._breakdown = (f"another process of the job did not answer: {error}",)
                raise Error(*self._breakdown) from error
            if not self._breakdown:
                self._leave()
            raise

    def _leave(self) -> None:
        """Ends every wait of this round and the next, this process's own too."""
        own = self._members[self.rank]
        self._breakdown = _interrupted(own)
        with contextlib.suppress(RuntimeError):
            for ahead in (0, 1):
                for key in (self._key("verdict", ahead + 1), self._key("all", ahead)):
                    self._offer(key, GONE + b"%d" % own)

    def _offer(self, key: str, value: bytes) -> bool:
        """Returns False if the key has a value already."""
        try:
            self._client.key_value_set_bytes(key, value)
        except RuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            return False
        return True

    def _wait_for(self, key: str, is_data: bool = False) -> bytes:
        def get() -> bytes:
            return bytes(self._client.blocking_key_value_get_bytes(key, TIMEOUT_SECONDS * 1000))

        found = _core.wait_for(get, self._name_the_late, self._leave)
        if found.startswith(GONE) and not is_data:
            self._breakdown = _interrupted(int(found.removeprefix(GONE)))
            raise Error(*self._breakdown)
        return found

    def _name_the_late(self) -> None:
        """Only the leader lists who has come, since a list for each process would flood the service."""
        if self._deadline is None or time.monotonic() < self._deadline:
            return
        self._deadline = None
        if self.rank == self._leader:
            late = [self._members[rank] for rank in sorted(set(range(self.size)) - self._messages().keys())]
            more = f" and {len(late) - 16} more" if len(late) > 16 else ""
            whom = f"process{'es' * (len(late) > 1)} {', '.join(map(str, late[:16]))}{more}" if late else ""
        else:
            whom = f"process {self._members[self._leader]}"
            with contextlib.suppress(RuntimeError):
                self._client.key_value_try_get_bytes(self._key(f"from/{self._leader}"))
                whom = f"other processes, which the log of {whom} names"
        if whom:
            logger.warning(
                "process %d has waited %d s for %s. Every process of the job has to make this call; "
                "tensorferry.save takes `processes` for a save by only some",
                self._members[self.rank],
                PATIENCE_SECONDS,
                whom,
            )

    def _messages(self) -> dict[int, bytes]:
        found = self._client.key_value_dir_get_bytes(self._key("from/"))
        return {int(key.rpartition("/")[2]): bytes(message) for key, message in found}

    def _key(self, name: str, ahead: int = 0) -> str:
        return f"tensorferry/{self._name}/{self._round + ahead}/{name}"


def _interrupted(process: int) -> tuple[str, str, str]:
    """Returns the problem, the cause and the fix."""
    problem = f"process {process} was interrupted while it waited for the others"
    return problem, "", "make the call again in every process, with a new CheckpointManager if it uses one"


@contextlib.contextmanager
def on_all_processes(channel: Channel | None, begins_call: bool = False) -> Iterator[None]:
    """If the block raises in any process, it raises in all, so that none waits for one that has given up.

    With `begins_call`, a process that has to wait long says for whom.
    """

    def first_failure(messages: list[bytes]) -> bytes:
        return next((each for each in messages if each != b"."), b".")

    try:
        yield
    except Exception as error:
        if channel:
            failure = json.dumps(fields_of(error, f"process {channel.rank} failed")).encode()
            channel.decide(failure, first_failure, begins_call)
        raise
    if channel and (failure := channel.decide(b".", first_failure, begins_call)) != b".":
        raise error_of(*json.loads(failure))


def _job() -> Any:
    """Returns JAX's distributed state, or None for a single process, which includes a forked child."""
    # JAX has no public name for its key-value store.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or state.client in (None, _inherited_client) or state.num_processes == 1:
        return None
    return state


def _leave_job() -> None:
    global _inherited_client
    if job := _job():
        _inherited_client = job.client


os.register_at_fork(after_in_child=_leave_job)


def is_alone() -> bool:
    return _job() is None


def is_on_all_processes(sharding: Any) -> bool:
    """Returns False for a single process."""
    job = _job()
    return bool(job) and len({device.process_index for device in sharding.device_set}) == job.num_processes


def spans_job(leaves: list[Leaf]) -> bool:
    """Returns whether there are several processes, and one of the arrays is sharded over all of them."""
    arrays = [] if is_alone() else [leaf.value for leaf in leaves if is_jax(leaf.value)]
    return any(map(is_on_all_processes, set(map(sharding_of, arrays)) - {None}))


def members_of(processes: Sequence[int] | None) -> list[int] | None:
    """Returns the indices of the processes that make a call, or None for all that there are."""
    if processes is None:
        return None
    members = sorted(set(map(operator.index, processes)))
    own, count = (sys.modules["jax"].process_index(), job.num_processes) if (job := _job()) else (0, 1)
    if own not in members or members[0] < 0 or members[-1] >= count:
        raise ValueError(f"processes are from 0 to {count - 1} and include this one, {own}, unlike {members}")
    return members


def process_index(channel: Channel | None, members: list[int] | None = None) -> int:
    """Returns JAX's number for this process, counted among `members`. On TPUs it is not the channel's rank.

    JAX may have to meet the other processes to find it, so call this once they are known to be here.
    """
    if channel is None:
        return 0
    return channel.rank if members else int(sys.modules["jax"].process_index())


def new_channel(members: list[int] | None = None) -> Channel | None:
    """Returns None for a single process. `members` are from `members_of`."""
    job = _job()
    if job is None or (members and len(members) == 1):
        return None
    group = f"{zlib.crc32(repr(members).encode()):x}" if members else "all"
    _channels[group] += 1
    own = sys.modules["jax"].process_index() if members else job.process_id
    return Channel(job.client, f"{group}-{_channels[group]}", members or range(job.num_processes), own)
