"""Loads a training job's first state from the first of its sources that exists."""

import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tensorferry import _core
from tensorferry._adapter import CHANGES, uses_of
from tensorferry._arrays import described, type_of
from tensorferry._candidates import Candidates, Prepare
from tensorferry._errors import FIXES, Error, logger
from tensorferry._iterator import Resumable
from tensorferry._lora_restore import LoraRestore
from tensorferry._manager import CheckpointManager
from tensorferry._options import PathLike, Size, check_arguments, model_options, resources, text_of
from tensorferry._pinned import Pins
from tensorferry._process_group import new_channel, on_all_processes
from tensorferry._restore import RestoreRequest, as_stored
from tensorferry._shards import borrow
from tensorferry._tree import flatten

Source: TypeAlias = Literal["run", "adapter", "huggingface", "weights", "state", "nothing"]
Conversion: TypeAlias = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """The result of `load_state`.

    Attributes:
        state: The state to train from.
        source: Where the state came from: `"run"`, `"huggingface"`, `"weights"`, `"state"`, `"adapter"` or
            `"nothing"`.
        path: The checkpoint that was read, or None.
        step: The number of the step that was restored, if the source is `"run"` or `"state"`.
        notes: A message for each damaged step that was skipped, and for each adaptation.
        lora: The adapter's settings, to pass to `save`. It is None unless `lora` was given.
    """

    state: Any = field(repr=False)
    source: Source
    path: str | None
    step: int | None
    notes: list[str]
    lora: dict[str, Any] | None


def load_state(
    target: Any,
    *,
    manager: CheckpointManager | None = None,
    iterator: Resumable | None = None,
    hf_path: PathLike | None = None,
    weights_path: PathLike | None = None,
    state_path: PathLike | None = None,
    conversion_fn: Conversion | str | None = None,
    adapter_path: PathLike | None = None,
    lora: Any = None,
    allow_changed: Collection[str] = (),
    partial: bool = False,
    init: Callable[[], Any] | None = None,
    config: PathLike | None = None,
    model: str | None = None,
    recipe: PathLike | None = None,
    memory: Size | None = None,
    threads: int | None = None,
) -> Loaded:
    """Returns the state that a training job starts from, whether the job is new or is resuming.

    It tries `manager`, `hf_path`, `weights_path` and `state_path` in that order, and uses the first that
    exists. With none, the state is freshly initialized.

    If the target has LoRA factors, its base weights always come from `hf_path` or `weights_path`, and are
    quantized where the target's are. Its adapter comes from `manager`, `adapter_path` or `state_path`, in
    that order, or is freshly initialized.

    Args:
        target: The training state to imitate. Its leaves may be abstract.
        manager: The run to resume. Its newest intact step is restored.
        iterator: A data iterator with Grain's `get_state` and `set_state`. Its position is restored in
            place, from `manager` or `state_path`.
        hf_path: A Hugging Face model to take the weights from.
        weights_path: A checkpoint to take only the weights from.
        state_path: A checkpoint to take the full training state from.
        conversion_fn: For a `state_path` in safetensors: a function, or its dotted name, that turns a dict
            of NumPy arrays into the nested state.
        adapter_path: A PEFT folder or a checkpoint to take the LoRA factors from.
        lora: The `qwix.LoraRule` of the target's adapter.
        allow_changed: What may differ from the adapter's earlier training: any of `"alpha"`, `"base"` and
            `"quantization"`. A change that is not listed is refused.
        partial: Whether to accept missing and unexpected tensors.
        init: A function that returns a freshly initialized state. It supplies the abstract leaves that are
            not restored.
        config: The model's config.json, or a folder that contains it. It is needed only when tensors must
            be renamed and the checkpoint has no config.
        model: A MaxText model name, as an alternative to `config`.
        recipe: A YAML file that describes a model family which is not built in.
        memory: The memory budget for buffers. The default is 256 MiB per thread.
        threads: The number of compute threads. The default is one per CPU.
    """
    check_arguments(load_state, dict(manager=manager))
    channel = manager._channel if manager else new_channel()
    with manager._on_all_processes() if manager else on_all_processes(channel, begins_call=True):
        check_arguments(load_state, locals())
        if target is None:
            raise TypeError("load_state needs a target")
        if not set(allow_changed) <= set(CHANGES):
            raise ValueError(f"allow_changed is a list from {list(CHANGES)}, not {allow_changed!r}")
        convert = imported(conversion_fn, "conversion_fn", ValueError)
        request = RestoreRequest(
            target, partial, init, model_options(config, model, recipe), resources(memory, threads), channel
        )
        has_adapter = "factor" in uses_of(request.leaves)
        lora_restore = LoraRestore(request, lora, allow_changed) if has_adapter else None
        if not lora_restore and (lora is not None or adapter_path):
            raise Error("the target has no adapter: no weight's name ends in lora_a or lora_b")
        base = text_of(hf_path) or text_of(weights_path)
    base_source: Source = "huggingface" if hf_path else "weights"

    def as_weights(checkpoint: _core.Checkpoint) -> tuple[_core.Checkpoint, bool]:
        if lora_restore:
            like = described((leaf.path, type_of(leaf)) for leaf in request.leaves)
            checkpoint = checkpoint.with_factors_for(like, base, lora_restore.is_scanned, request.model)
        return checkpoint, True

    def as_state(checkpoint: _core.Checkpoint) -> tuple[_core.Checkpoint, bool]:
        if not checkpoint.is_safetensors:
            return checkpoint, False
        checkpoint = _converted(checkpoint, convert, request.resources)
        uses = zip(checkpoint.leaves(), checkpoint.uses(), strict=True)
        beside = [leaf[0] for leaf, use in uses if use in ("optimizer", "other")]
        # A step means nothing to a run whose optimizer starts afresh.
        return checkpoint, not beside or (beside == [("step",)] and request.wants_optimizer)

    # An adapter's own checkpoint comes first, and tells whether the base is needed.
    order: list[tuple[Source, str, Prepare]] = [
        ("adapter", text_of(adapter_path), as_weights) if lora_restore else (base_source, base, as_weights),
        ("state", text_of(state_path), as_state),
    ]
    read = lora_restore.read_adapter if lora_restore else request.read
    with Pins(channel) as pins, Candidates(read, iterator, channel) as candidates:
        request.model = pins.model(config, model, recipe)
        source: Source = "run" if manager and candidates.from_run(manager._run, None) else "nothing"
        for name, place, prepare in order:
            if place and source == "nothing":
                source = name
                if name == "adapter":
                    base = pins.path(base)
                candidates.from_path(place, request.wants_optimizer and name == "state", prepare=prepare)
        checkpoint = candidates.checkpoint
        if lora_restore and checkpoint:
            lora_restore.take_adapter(checkpoint, candidates.values)
        if lora_restore and base and (lora_restore.lacks_base or not checkpoint):
            opened = lora_restore.take_base(base, channel)
            if not checkpoint:
                source, checkpoint = base_source, opened
        state = lora_restore.finish() if lora_restore else request.tree_of(candidates.values)
        candidates.notes += lora_restore.notes if lora_restore else []
    path = checkpoint.path if checkpoint else None
    logger.info("the state's source is %s (%s)", source, path)
    return Loaded(
        state=state,
        source=source,
        path=path,
        step=checkpoint.step if checkpoint and source in ("run", "state") else None,
        notes=candidates.notes,
        lora=lora_restore.record if lora_restore and lora is not None else None,
    )


def imported(
    function: Conversion | str | None, argument: str, failure: type[Exception] = Error
) -> Conversion | None:
    try:
        found = pkgutil.resolve_name(function) if isinstance(function, str) else function
    except (ImportError, AttributeError, ValueError) as error:
        raise failure(f"{argument}={function} cannot be imported: {error}") from error
    if found is not None and not callable(found):
        raise failure(f"{argument}={function} is not a function")
    return found


def _converted(
    checkpoint: _core.Checkpoint, convert: Conversion | None, limits: _core.Resources
) -> _core.Checkpoint:
    if convert is None:
        raise Error(
            f"{checkpoint.path!r} is safetensors, whose flat names do not say where a training state keeps "
            "each tensor",
            fix=FIXES["conversion"],
        )
    tensors = {"/".join(map(str, path)): value for path, value in as_stored(checkpoint, limits)}
    return checkpoint.with_tree(borrow(flatten(convert(tensors))[0]))
