"""The restore order of a training job."""

import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from tensorferry import _core
from tensorferry._adapter import check_changes
from tensorferry._errors import Error
from tensorferry._hold import hold
from tensorferry._iterator import Resumable
from tensorferry._manager import Attempts, CheckpointManager
from tensorferry._options import PathLike, Size, model_options, resources, text_of
from tensorferry._peers import Exchange, new_exchange, together
from tensorferry._restore import Wish, initial_values, logger, restore_from
from tensorferry._tree import flatten
from tensorferry._tuning import Tuning, has_adapter

Source: TypeAlias = Literal["run", "adapter", "huggingface", "weights", "state", "nothing"]
Conversion: TypeAlias = Callable[[dict[str, Any]], Any]

# In the extension's order.
SOURCES: tuple[Source, ...] = ("run", "huggingface", "weights", "state", "nothing")


@dataclass(frozen=True)
class Loaded:
    state: Any
    source: Source
    path: str | None  # what was read
    step: int | None  # the number of its step folder, for a source that continues a run
    notes: list[str]  # damage that was passed over, and every adaptation
    lora: dict[str, Any] | None = None  # the adapter's record, to pass to `save`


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
    """The state to start a job from: that of the first of these that there is.

    1. The newest whole step of `manager`, with `iterator` set in place.
    2. The weights of the Hugging Face model at `hf_path`.
    3. The weights of the checkpoint at `weights_path`.
    4. All of the checkpoint at `state_path`, with `iterator`. For safetensors, `conversion_fn`, a function or
       its dotted name, turns a dict of its tensors into the nested state.
    5. Nothing: the state is as initialised.

    What is not restored keeps the target's value, or gets that of `init()` if the target's is abstract.

    A target with a LoRA adapter gets its base from 2 or 3, quantised where the target's is, and its adapter
    from 1, `adapter_path` or 4, or else as initialised. `lora` is its qwix.LoraRule. An adapter that was
    trained with another "alpha", "base" or "quantization" is refused unless `allow_changed` lists that.
    """
    exchange = new_exchange()
    with together(exchange):
        if target is None:
            raise Error("load_state needs a target")
        check_changes(allow_changed)
        convert = _imported(conversion_fn)
        wish = Wish(target, partial, init, model_options(config, model, recipe), resources(memory, threads))
        tuning = Tuning(wish, lora, allow_changed) if has_adapter(target) else None
        if not tuning and (lora is not None or adapter_path):
            raise Error("the target has no adapter: no weight's name ends in lora_a or lora_b")
        base = text_of(hf_path), text_of(weights_path)
        # An adapter's own checkpoint comes first, and tells whether the base is needed.
        paths = *(("", text_of(adapter_path)) if tuning else base), text_of(state_path)
    with Attempts(replace(wish, choose=tuning.choose) if tuning else wish, iterator, exchange) as attempts:

        def attempt(checkpoint: _core.Checkpoint, origin: int) -> None:
            if tuning and SOURCES[origin] == "weights":
                checkpoint = checkpoint.with_maxtext_factors(
                    base[0] or base[1], tuning.is_scanned, wish.model
                )
            if SOURCES[origin] != "run":
                attempts.notes += checkpoint.notes
            if SOURCES[origin] == "state" and convert and checkpoint.is_safetensors:
                checkpoint = _converted(checkpoint, convert, wish)
                attempts(checkpoint, weights_only=not checkpoint.has_optimizer())
            else:
                attempts(checkpoint, weights_only=SOURCES[origin] in ("huggingface", "weights"))

        run = manager._run if manager else None
        source = SOURCES[_core.load(run, *paths, convert is not None, exchange, attempt, attempts.notes)]
        checkpoint, state = (None, None) if source == "nothing" else (attempts.checkpoint, attempts.tree)
        if tuning:
            if checkpoint:
                tuning.take_adapter(checkpoint, state)
                source = "adapter" if source == "weights" else source
            if any(base) and (tuning.lacks_base or not checkpoint):
                origin, opened = _opened(*base, exchange)
                tuning.take_base(opened, exchange)
                source, checkpoint = (source, checkpoint) if checkpoint else (origin, opened)
            state = tuning.finish()
            attempts.notes += tuning.notes
    record = tuning.record if tuning and lora is not None else None
    if checkpoint is None:
        logger.info("nothing to restore: the state is as initialised")
        return Loaded(state if tuning else _initial(target, init), source, None, None, attempts.notes, record)
    logger.info("restored from %r (%s)", checkpoint.path, source)
    step = checkpoint.step if source in ("run", "state") else None
    return Loaded(state, source, checkpoint.path, step, attempts.notes, record)


def _opened(hf_path: str, weights_path: str, exchange: Exchange | None) -> tuple[Source, _core.Checkpoint]:
    opened: list[_core.Checkpoint] = []
    origin = _core.load(None, hf_path, weights_path, "", False, exchange, lambda it, _: opened.append(it), [])
    return SOURCES[origin], opened[0]


def _imported(function: Conversion | str | None) -> Conversion | None:
    try:
        found = pkgutil.resolve_name(function) if isinstance(function, str) else function
    except (ImportError, AttributeError, ValueError) as error:
        raise Error(f"conversion_fn {function!r} cannot be imported: {error}") from error
    if found is not None and not callable(found):
        raise Error(f"conversion_fn {function!r} is not a function")
    return found


def _converted(checkpoint: _core.Checkpoint, convert: Conversion, wish: Wish) -> _core.Checkpoint:
    stored, _ = restore_from(checkpoint, replace(wish, target=None))
    flat = {"/".join(map(str, leaf.path)): leaf.value for leaf in flatten(stored)[0]}
    return checkpoint.with_tree(hold(flatten(convert(flat))[0]))


def _initial(target: Any, init: Callable[[], Any] | None) -> Any:
    leaves, build = flatten(target)
    leaves = [leaf for leaf in leaves if not leaf.empty]
    values = initial_values(leaves, list(range(len(leaves))), init)
    return build(values[index] for index in range(len(leaves)))
