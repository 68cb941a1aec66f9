"""One checkpoint at a path."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorferry import _core
from tensorferry._hold import hold
from tensorferry._lazy import LazyArray
from tensorferry._options import PathLike, Size, metadata_json, model_options, resources, text_of
from tensorferry._peers import new_exchange
from tensorferry._restore import Wish, report, restore_from
from tensorferry._tree import EMPTY, flatten, nest


def save(
    path: PathLike,
    tree: Any,
    *,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
    compress: str = "none",
    memory: Size | None = None,
    threads: int | None = None,
) -> None:
    """Writes `tree` as a checkpoint that stock Orbax reads. It is durable when this returns.

    Under jax.distributed every process calls it, and each writes its own shards.
    """
    held = hold(flatten(tree)[0])
    _core.save(
        text_of(path),
        held,
        overwrite,
        metadata_json(metadata),
        compress,
        resources(memory, threads),
        new_exchange(),
    )


def restore(
    path: PathLike,
    target: Any = None,
    *,
    partial: bool = False,
    init: Callable[[], Any] | None = None,
    step: int | None = None,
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
    """
    checkpoint = _core.Checkpoint(text_of(path), step, item or "")
    report(checkpoint.notes)
    wish = Wish(target, partial, init, model_options(config, model, recipe), resources(memory, threads))
    tree, notes = restore_from(checkpoint, wish)
    report(notes)
    return tree


def open(path: PathLike, *, step: int | None = None, item: str | None = None) -> Any:
    """The stored tree, as dicts and lists of LazyArray. Only metadata is read."""
    checkpoint = _core.Checkpoint(text_of(path), step, item or "")
    report(checkpoint.notes)

    def value_of(index: int, kind: str, text: str, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype:
            return LazyArray(checkpoint, index, dtype, shape)
        return text if kind == "string" else EMPTY[kind]()

    return nest((leaf[0], value_of(index, *leaf[1:])) for index, leaf in enumerate(checkpoint.leaves()))
