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
from tensorferry._process_group import new_channel, on_all_processes
from tensorferry._restore import RestoreRequest, as_stored
from tensorferry._shards import borrow
from tensorferry._tree import flatten

Source: TypeAlias = Literal["run", "adapter", "huggingface", "weights", "state", "nothing"]
Conversion: TypeAlias = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """What `load_state` returns."""

    state: Any = field(repr=False)
    source: Source
    path: str | None  # what was read
    step: int | None  # the number of its step folder, for a source that continues a run
    notes: list[str]  # damage that was skipped, and every adaptation
    lora: dict[str, Any] | None  # the adapter's record, to pass to `save`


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
    """Returns the state to start a job from. It tries these sources in order, and uses the first that exists.

    1. The newest whole step of `manager`, with `iterator` set in place.
    2. The weights of the Hugging Face model at `hf_path`.
    3. The weights of the checkpoint at `weights_path`.
    4. All of the checkpoint at `state_path`, with `iterator`. For safetensors, `conversion_fn`, a function or
       its dotted name, turns a dict of its tensors into the nested state.
    5. Nothing: the state is as initialised.

    What is not restored keeps the target's value, or gets that of `init()` if the target's is abstract.

    A target with a LoRA adapter gets its base from 2 or 3, quantized where the target's is, and its adapter
    from 1, `adapter_path` or 4, or else as initialised. `lora` is its qwix.LoraRule. An adapter that was
    trained with another "alpha", "base" or "quantization" is refused unless `allow_changed` lists that.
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
    with Candidates(
        lora_restore.read_adapter if lora_restore else request.read, iterator, channel
    ) as candidates:
        source: Source = "run" if manager and candidates.from_run(manager._run, None) else "nothing"
        for name, place, prepare in order:
            if place and source == "nothing":
                source = name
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
