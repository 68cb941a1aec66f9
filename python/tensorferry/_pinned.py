"""Pins paths on the Hub to one commit, since a branch may move while the processes of a job read it."""

from tensorferry import _core
from tensorferry._options import PathLike, model_options, text_of
from tensorferry._process_group import Channel


def is_on_hub(path: PathLike | None) -> bool:
    return text_of(path).startswith("hf://")


def pinned(path: PathLike | None, channel: Channel | None) -> str:
    """Returns `path` at the commit that the first process finds. All processes of `channel` call it."""
    return _core.pin_in_all(text_of(path), channel) if is_on_hub(path) else text_of(path)


def pinned_model(
    config: PathLike | None, model: str | None, recipe: PathLike | None, channel: Channel | None
) -> _core.ModelOptions:
    """Returns the model options, with paths that mean the same commit in all processes of `channel`."""
    if channel:
        config, recipe = pinned(config, channel), pinned(recipe, channel)
    return model_options(config, model, recipe)
