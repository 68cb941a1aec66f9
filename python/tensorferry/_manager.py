"""The checkpoints of a training run."""

import contextlib
import json
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tensorferry import _core, _iterator
from tensorferry._adapter import adapter_of, with_record
from tensorferry._candidates import Candidates
from tensorferry._errors import Error, logger, report
from tensorferry._exit import finish_with
from tensorferry._linen import as_saved, has_linen_layout
from tensorferry._options import (
    PathLike,
    Size,
    Step,
    bytes_in,
    check_arguments,
    checked,
    metadata_json,
    model_options,
    number_of,
    resources,
    text_of,
)
from tensorferry._preemption import Preemption
from tensorferry._process_group import new_channel, on_all_processes, process_index
from tensorferry._restore import RestoreRequest
from tensorferry._shards import borrow


class CheckpointManager:
    """Saves the steps of a training run in the background, deletes old steps, and restores the newest.

    Use it as a context manager, or call `close` at the end. Under `jax.distributed`, every process makes
    one, and calls `save` and `restore` with the same steps. A forked child must make its own.

    Args:
        directory: The run's folder. With several processes, all of them must see it.
        max_to_keep: How many of the newest steps to keep. The default is to keep all.
        keep_period: Steps whose number is a multiple of this are never deleted.
        save_interval_steps: `save` stores the steps whose number is a multiple of this.
        local_directory: A fast folder on each host. Each process saves there first, and the copy to
            `directory` follows in the background.
        local_save_interval_steps: The interval for `local_directory`. The default is `save_interval_steps`.
        local_max_to_keep: How many of the newest steps to keep in `local_directory`.
        asynchronous: Whether `save` may return before the step is durable.
        save_on_preemption: Whether the first `save` after SIGTERM is forced, and waits until it is durable.
        item: The name of the Orbax item that holds the tree. By default, the run's existing name is kept.
        compress: `"none"`, `"zstd"` or `"planes"`. All are lossless. The default is `"planes"` in a bucket
            and `"none"` elsewhere.
        zarr: The version of the zarr format, 2 or 3.
        ocdbt: Whether to store the chunks in an OCDBT database. If false, each chunk is a file.
        memory: The memory budget for all but the host copies of a save. The default is 256 MiB per thread.
        staging_memory: The limit on the host copies that an asynchronous save makes of its shards. The
            default is half of this process's share of the host's free memory.
        threads: The number of compute threads. The default is one per CPU.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        max_to_keep: int | None = None,
        keep_period: int | None = None,
        save_interval_steps: int = 1,
        local_directory: PathLike | None = None,
        local_save_interval_steps: int | None = None,
        local_max_to_keep: int = 2,
        asynchronous: bool = True,
        save_on_preemption: bool = False,
        item: str | None = None,
        compress: str | None = None,
        zarr: int = 3,
        ocdbt: bool = True,
        memory: Size | None = None,
        staging_memory: Size | None = None,
        threads: int | None = None,
    ) -> None:
        # Copies run concurrently with saves, and a channel serves only one thread.
        self._channel, copy_channel = new_channel(), new_channel()
        with on_all_processes(self._channel, begins_call=True):
            check_arguments(CheckpointManager.__init__, locals())
            self._directory, self._resources = text_of(directory), resources(memory, threads)
            options = _core.RunOptions(
                save_interval_steps,
                max_to_keep or 0,
                keep_period or 0,
                text_of(local_directory),
                local_save_interval_steps or save_interval_steps,
                local_max_to_keep,
                item or "",
                compress,
                zarr,
                ocdbt,
                self._resources,
                bytes_in("staging_memory", staging_memory),
            )
        self._waits = not asynchronous
        self._run = _core.Run(self._directory, options, self._channel, copy_channel)
        self._preemption = Preemption(self._channel is not None) if save_on_preemption else None
        self._step_before_notice: int | None = None
        self._has_saved = False
        self._has_linen_layout: bool | None = None
        self._is_closed = False
        finish_with(self, self._run)

    @contextlib.contextmanager
    def _on_all_processes(self) -> Iterator[None]:
        """Runs a block as `on_all_processes` does, once the last save has released the channel. A process
        that is interrupted in that wait has not yet contacted the others, and can call again.
        """
        self._run.require_own_process()
        with on_all_processes(self._channel, begins_call=True):
            try:
                yield
            except Exception:
                self._run.wait_for_save()
                raise
            self._run.wait_for_save()

    @checked
    def should_save(self, step: int) -> bool:
        """Returns whether `save` would store `step` without `force`."""
        return self.reached_preemption(step) or self._run.should_save(operator.index(step))

    @checked
    def reached_preemption(self, step: int) -> bool:
        """Returns whether the job has been told to stop. If so, call `save` for `step` and then exit."""
        # A notice that arrives after `save` has skipped this step takes effect from the next step on.
        return operator.index(step) != self._step_before_notice and self._is_preempted(step)

    def _is_preempted(self, step: int) -> bool:
        return self._preemption is not None and self._preemption.reached(operator.index(step))

    def save(
        self,
        step: int,
        tree: Any,
        *,
        iterator: _iterator.Stateful | None = None,
        metadata: Mapping[str, Any] | None = None,
        lora: Mapping[str, Any] | None = None,
        force: bool = False,
    ) -> bool:
        """Saves a step if the save intervals or a preemption call for it, and returns whether it did.

        When it returns, the tree's arrays may be changed or donated. If an earlier save has failed in the
        background, this call raises its error.

        Args:
            step: The step number.
            tree: The state to save. MaxText's NNX models are stored in the Linen layout, as MaxText does.
            iterator: A data iterator with Grain's `get_state`. Each process stores its own position.
            metadata: JSON values to store as Orbax's `custom_metadata`.
            lora: The `lora` field of the result of `load_state`. If it is given, the base weights are left
                out, and the adapter's settings are recorded.
            force: Whether to save regardless of the save intervals.
        """
        self._run.require_own_process()
        if self._is_closed:
            raise Error(f"the manager of {self._directory!r} is closed")
        check_arguments(CheckpointManager.save, dict(step=step))
        step = operator.index(step)
        is_urgent = self._is_preempted(step)
        self._step_before_notice = None if is_urgent else step
        # Only some processes may know yet that the last save has failed, so they agree on a repeated step.
        if not (force or self.should_save(step) or (self._channel and self._run.is_due(step))):
            self._run.raise_failure()
            return False
        self._run.remember_steps(True)
        if self._has_linen_layout is None:
            self._look_at_layout()
        with self._on_all_processes():
            check_arguments(CheckpointManager.save, locals())
            if not self._has_saved and (newest := self.latest_step() or 0) > step:
                logger.warning("%r has step %d, which a resume prefers to %d", self._directory, newest, step)
            self._has_saved = True
            held = borrow(as_saved(tree, bool(self._has_linen_layout)) if lora is None else adapter_of(tree))
            beside = metadata_json(with_record(metadata, lora)), _iterator.state_of(iterator)
        index = process_index(self._channel)
        try:
            return self._run.save(
                step, held, *beside, index, bool(force or is_urgent), is_urgent or self._waits
            )
        finally:
            report(self._run.take_notes())

    def _look_at_layout(self) -> None:
        """The processes agree on it, since a step may be in the local folders of only some."""
        seen = False
        with self._on_all_processes():
            for step in reversed(self.all_steps()) if "flax.nnx" in sys.modules else ():
                try:
                    seen = has_linen_layout(self._run.peek(step))
                    break
                except Error as error:
                    if error.kind in ("io", "cancelled"):
                        raise
        self._has_linen_layout = self._channel.decide(b"%d" % seen, max) == b"1" if self._channel else seen

    def restore(
        self,
        step: Step | None = None,
        target: Any = None,
        *,
        iterator: _iterator.Resumable | None = None,
        partial: bool = False,
        init: Callable[[], Any] | None = None,
    ) -> Any:
        """Reads a step into a new tree, as `tensorferry.restore` does.

        Args:
            step: The step to read. The default is the newest intact one, which `latest_step` returns
                afterwards.
            target: The tree to imitate. Without it, the result is dicts and lists of NumPy arrays.
            iterator: A data iterator with Grain's `get_state` and `set_state`. Its position is restored in
                place.
            partial: Whether to accept missing and unexpected tensors.
            init: A function that returns a freshly initialized tree. It supplies the abstract leaves that
                are not restored.
        """
        with self._on_all_processes():
            check_arguments(CheckpointManager.restore, locals())
            request = RestoreRequest(
                target, partial, init, model_options(None, None, None), self._resources, self._channel
            )
        with Candidates(request.read, iterator, self._channel) as candidates:
            if not candidates.from_run(self._run, number_of(step)):
                raise Error(f"{self._directory!r} has no step to restore")
            return request.tree_of(candidates.values)

    def all_steps(self) -> list[int]:
        """Returns the sorted step numbers, including local ones, but not those found to be damaged.

        It waits for a save that is in progress. From its first save until it is closed, a manager answers
        from memory, and does not see the steps of other jobs.
        """
        return sorted(self._run.steps())

    def latest_step(self) -> int | None:
        """Returns the last of `all_steps`, or None if the run has no step."""
        return max(self._run.steps(), default=None)

    def _peek(self, step: Step) -> _core.Checkpoint:
        number = self.latest_step() if isinstance(step, str) else step
        if number is None:
            raise Error(f"{self._directory!r} has no step")
        return self._run.peek(number)

    @checked
    def metadata(self, step: Step) -> dict[str, Any]:
        """Returns the `metadata` that was saved with `step`."""
        return dict(json.loads(self._peek(step).metadata))

    @checked
    def iterator_states(self, step: Step) -> list[Any]:
        """Returns the state of each process's data iterator at `step`, ordered by `jax.process_index()`."""
        checkpoint = self._peek(step)
        return [json.loads(checkpoint.iterator_state(index)) for index in range(checkpoint.iterator_count)]

    def wait_until_finished(self) -> None:
        """Waits until every save and every copy to `directory` is durable, or raises a failure's error."""
        self._run.require_own_process()
        try:
            self._run.wait()
        finally:
            report(self._run.take_notes())

    def close(self) -> None:
        """Waits as `wait_until_finished` does. Afterwards the manager can still read, but cannot save.

        If the wait is interrupted, the manager stays open. In a forked child, this does nothing.
        """
        if self._run.is_inherited:
            return
        try:
            self.wait_until_finished()
        except Exception:
            self._stop_saving()
            raise
        self._stop_saving()

    def _stop_saving(self) -> None:
        self._is_closed = True
        self._run.remember_steps(False)
        if self._preemption:
            self._preemption.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
