"""Pins paths on the Hub to one commit, since a branch may move while the processes of a job read it."""

from typing import Self

from tensorferry import _core
from tensorferry._errors import Error, error_of
from tensorferry._options import PathLike, model_options, text_of
from tensorferry._process_group import Channel

_NULL_COMMIT = "0" * 40


def is_on_hub(path: PathLike | None) -> bool:
    return text_of(path).startswith("hf://")


class Pins:
    """Pins the paths of one restore. All processes of `channel` make the same calls.

    A path whose lookup fails is pinned to Git's null commit, which no repository has. A restore that never
    reads that path then succeeds. If a restore does read the path, the `with` block raises the lookup's
    error.
    """

    def __init__(self, channel: Channel | None) -> None:
        self._channel = channel
        self._failures: dict[str, str] = {}  # by the repository's URL at the null commit

    def path(self, path: PathLike | None) -> str:
        """Returns `path` at the commit that the first process finds."""
        if not is_on_hub(path):
            return text_of(path)
        url, failure = _core.pin_in_all(text_of(path), _NULL_COMMIT, self._channel)
        if failure:
            self._failures[url.partition(_NULL_COMMIT)[0] + _NULL_COMMIT] = failure
        return url

    def model(
        self, config: PathLike | None, model: str | None, recipe: PathLike | None
    ) -> _core.ModelOptions:
        """Returns the model options, with paths that mean the same commit in all processes."""
        if self._channel:
            config, recipe = self.path(config), self.path(recipe)
        return model_options(config, model, recipe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for repository, failure in self._failures.items():
            if isinstance(error, Error) and repository in error.problem:
                raise error_of("io", failure, "", "") from None
