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
    """Saves the steps of a run in the background, keeps the newest, and resumes from the newest whole one.

    Steps that `save_interval_steps` divides go to `directory`, which keeps the newest `max_to_keep` and those
    that `keep_period` divides. With a `local_directory`, each process writes there first, also the steps that
    `local_save_interval_steps` divides, and the copy to `directory` follows in the background. A save
    copies the shards that it writes into at most `staging_memory`, by default half of this process's share of
    the host's free memory. `memory` bounds all else that a save or a restore takes.

    Under jax.distributed every process makes one, and calls `save` and `restore` with the same steps. A
    forked child cannot use its parent's manager, and makes its own. Ctrl-C ends any wait, and a save that is
    in the background goes on.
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
        return self.reached_preemption(step) or self._run.should_save(operator.index(step))

    @checked
    def reached_preemption(self, step: int) -> bool:
        """Whether the job has been told to stop. After `save` of this step, it can."""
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
        """Saves `step` if it is due, and returns whether it did. Its arrays may then be changed or donated.

        An error of an earlier save is raised here. MaxText's NNX models, and any NNX state in a run that has
        that layout, are stored in the Linen layout, without caches and intermediates. With `lora`, which
        `load_state` returns, the base weights are left out and that record is stored.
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
        """As `tensorferry.restore`, and sets `iterator` in place. With no step, it is the newest that is
        whole, which `latest_step` gives from then on."""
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
        """In either tier, but for those found damaged. It waits for a save that is under way.

        From its first save until it is closed, a manager answers from memory, and does not see other jobs.
        """
        return sorted(self._run.steps())

    def latest_step(self) -> int | None:
        return max(self._run.steps(), default=None)

    def _peek(self, step: Step) -> _core.Checkpoint:
        number = self.latest_step() if isinstance(step, str) else step
        if number is None:
            raise Error(f"{self._directory!r} has no step")
        return self._run.peek(number)

    @checked
    def metadata(self, step: Step) -> dict[str, Any]:
        return dict(json.loads(self._peek(step).metadata))

    @checked
    def iterator_states(self, step: Step) -> list[Any]:
        """The state of each process's data iterator."""
        checkpoint = self._peek(step)
        return [json.loads(checkpoint.iterator_state(index)) for index in range(checkpoint.iterator_count)]

    def wait_until_finished(self) -> None:
        """Returns when every save is durable in every tier, or raises the error of one that failed."""
        self._run.require_own_process()
        try:
            self._run.wait()
        finally:
            report(self._run.take_notes())

    def close(self) -> None:
        """Waits as `wait_until_finished` does. From then on the run can be read, and not saved to.

        If it is interrupted, the manager stays open. In a forked child it does nothing.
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
