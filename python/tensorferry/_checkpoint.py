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
from tensorferry._pinned import Pins, is_on_hub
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
    """Saves a tree as a checkpoint that stock Orbax can read, and returns once it is durable.

    Under `jax.distributed`, every process must make the call, and each writes its own shards.

    Args:
        path: The folder to create. If the path ends in `.safetensors`, one such file is written instead.
        tree: A tree of NumPy or JAX arrays, random keys, numbers and strings, such as a Flax or optax state.
        overwrite: Whether to replace an existing checkpoint at `path`.
        metadata: JSON values to store as Orbax's `custom_metadata`.
        lora: The `lora` field of the result of `load_state`. If it is given, the base weights are left out,
            and the adapter's settings are recorded.
        compress: `"none"`, `"zstd"` or `"planes"`. All are lossless. The default is `"planes"` in a bucket
            and `"none"` elsewhere.
        zarr: The version of the zarr format, 2 or 3.
        ocdbt: Whether to store the chunks in an OCDBT database. If false, each chunk is a file.
        memory: The memory budget for buffers. The default is 256 MiB per thread.
        threads: The number of compute threads. The default is one per CPU.
        processes: The `jax.process_index()` of each process that makes the call, if not all of them do.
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
    """Reads a checkpoint into a new tree with the structure, dtypes and shardings of `target`.

    Differences in layer layout, wrapper keys, Hugging Face names and dtypes are adapted and logged.

    Args:
        path: A checkpoint of any supported format. From a training run, the newest intact step is read.
        target: The tree to imitate. Its leaves may be abstract, such as `jax.ShapeDtypeStruct`. Without a
            target, the result is nested dicts and lists of NumPy arrays.
        partial: Whether to accept missing and unexpected tensors. A missing one keeps the target's value.
        init: A function that returns a freshly initialized tree. It supplies the abstract leaves that are
            not restored.
        step: The step of a run to read. The default is the newest intact one.
        item: The item of an Orbax step to read. The default is the one with the weights.
        config: The model's config.json, or a folder that contains it. It is needed only when tensors must
            be renamed and the checkpoint has no config.
        model: A MaxText model name, as an alternative to `config`.
        recipe: A YAML file that describes a model family which is not built in.
        memory: The memory budget for buffers. The default is 256 MiB per thread.
        threads: The number of compute threads. The default is one per CPU.

    Raises:
        MismatchError: A tensor is missing, unexpected or of the wrong shape. No data has been read yet.
        DamagedError: The checkpoint is damaged, and there is no older step to fall back on.
    """
    step = number_of(step)
    request = RestoreRequest(
        target, partial, init, model_options(config, model, recipe), resources(memory, threads)
    )
    # Processes that hold parts of the same arrays communicate to divide the reading, or to agree on a source.
    if spans_job(request.leaves) and (
        has_replicas(request.leaves)
        or any(map(is_on_hub, (path, config, recipe)))
        or (step is None and _core.is_run(text_of(path)))
    ):
        request.channel = new_channel()
        with on_all_processes(request.channel, begins_call=True):
            pass
    with Pins(request.channel) as pins, Candidates(request.read, None, request.channel) as candidates:
        request.model = pins.model(config, model, recipe)
        candidates.from_path(text_of(path), request.wants_optimizer, step, item or "")
        return request.tree_of(candidates.values)


@checked
def open(path: PathLike, *, step: Step | None = None, item: str | None = None) -> Any:
    """Opens a checkpoint as nested dicts and lists of `LazyArray`. Only metadata is read.

    Args:
        path: A checkpoint of any supported format.
        step: The step of a run to open. The default is the newest finished one.
        item: The item of an Orbax step to open. The default is the one with the weights.
    """
    # The arrays may be read after the working folder has changed.
    where = str(Path(path).absolute()) if Path(path).exists() else text_of(path)
    checkpoint = _core.Checkpoint(where, number_of(step), item or "")
    report(checkpoint.notes)

    def value_of(index: int, kind: str, text: str, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype:
            return LazyArray(checkpoint, index, dtype, shape)
        return text if kind == "string" else EMPTY[kind]()

    return nest((leaf[0], value_of(index, *leaf[1:])) for index, leaf in enumerate(checkpoint.leaves()))
