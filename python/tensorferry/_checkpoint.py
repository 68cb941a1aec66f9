"""Saves, restores and opens a single checkpoint at a path."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry import _core
from tensorferry._adapter import adapter_of, with_record
from tensorferry._candidates import Candidates
from tensorferry._errors import report
from tensorferry._exchange import has_replicas
from tensorferry._lazy import LazyArray
from tensorferry._options import (
    PathLike,
    Size,
    Step,
    check_arguments,
    checked,
    metadata_json,
    model_options,
    number_of,
    resources,
    text_of,
)
from tensorferry._process_group import members_of, new_channel, on_all_processes, process_index, spans_job
from tensorferry._restore import RestoreRequest
from tensorferry._shards import borrow
from tensorferry._tree import EMPTY, flatten, nest


def save(
    path: PathLike,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    lora: Mapping[str, Any] | None = None,
    compress: str | None = None,
    zarr: int = 3,
    ocdbt: bool = True,
    memory: Size | None = None,
    threads: int | None = None,
    processes: Sequence[int] | None = None,
) -> None:
    """Writes `tree` as a checkpoint that stock Orbax reads. It is durable when this returns.

    A `path` that ends in .safetensors gets that one file instead, with `/` between the keys of a name.

    Under jax.distributed every process calls it, and each writes its own shards. If only some call it,
    `processes` lists their `jax.process_index()`. With `lora`, which `load_state` returns, the base
    weights are left out and that record is stored.
    """
    check_arguments(save, dict(processes=processes))
    members = members_of(processes)
    channel = new_channel(members)
    with on_all_processes(channel, begins_call=True):
        check_arguments(save, locals())
        held = borrow(flatten(tree)[0] if lora is None else adapter_of(tree), members)
        place, beside = text_of(path), metadata_json(with_record(metadata, lora))
        limits = resources(memory, threads)
    _core.save(
        place,
        held,
        overwrite,
        beside,
        compress,
        zarr,
        ocdbt,
        limits,
        channel,
        process_index(channel, members),
    )


@checked
def restore(
    path: PathLike,
    target: Any = None,
    *,
    partial: bool = False,
    init: Callable[[], Any] | None = None,
    step: Step | None = None,
    item: str | None = None,
    config: PathLike | None = None,
    model: str | None = None,
    recipe: PathLike | None = None,
    memory: Size | None = None,
    threads: int | None = None,
) -> Any:
    """Returns a new tree with the structure, dtypes and shardings of `target`, whose leaves may be abstract.

    With no target, it is dicts and lists of NumPy arrays. Layer layouts, wrappings, Hugging Face's names and
    dtypes are adapted, and each adaptation is logged. A tensor that is missing, surplus or misshapen raises
    MismatchError before any data is read. With `partial`, a surplus one is left, and a missing one keeps the
    target's value, or gets that of `init()` if the target's is abstract.

    Of a run, it takes the newest step that is intact, as `CheckpointManager.restore` does.
    """
    step = number_of(step)
    request = RestoreRequest(
        target, partial, init, model_options(config, model, recipe), resources(memory, threads)
    )
    # Processes that hold parts of the same arrays communicate to divide the reading, or to agree on a step.
    if spans_job(request.leaves) and (
        has_replicas(request.leaves) or (step is None and _core.is_run(text_of(path)))
    ):
        request.channel = new_channel()
        with on_all_processes(request.channel, begins_call=True):
            pass
    with Candidates(request.read, None, request.channel) as candidates:
        candidates.from_path(text_of(path), request.wants_optimizer, step, item or "")
        return request.tree_of(candidates.values)


@checked
def open(path: PathLike, *, step: Step | None = None, item: str | None = None) -> Any:
    """The stored tree, as dicts and lists of LazyArray. Only metadata is read."""
    # The arrays may be read after the working folder has changed.
    where = str(Path(path).absolute()) if Path(path).exists() else text_of(path)
    checkpoint = _core.Checkpoint(where, number_of(step), item or "")
    report(checkpoint.notes)

    def value_of(index: int, kind: str, text: str, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype:
            return LazyArray(checkpoint, index, dtype, shape)
        return text if kind == "string" else EMPTY[kind]()

    return nest((leaf[0], value_of(index, *leaf[1:])) for index, leaf in enumerate(checkpoint.leaves()))
