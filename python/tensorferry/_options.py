"""Keyword arguments as the extension takes them."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from tensorferry import _core
from tensorferry._errors import Error

PathLike: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str


def text_of(path: PathLike | None) -> str:
    return "" if path is None else os.fspath(path)


def resources(memory: Size | None, threads: int | None) -> _core.Resources:
    if threads is not None and threads < 1:
        raise Error(f"threads is at least 1, not {threads}")
    return _core.Resources("" if memory is None else str(memory), threads or 0)


def model_options(config: PathLike | None, model: str | None, recipe: PathLike | None) -> _core.ModelOptions:
    return _core.ModelOptions(text_of(config), model or "", text_of(recipe))


def as_json(value: Any) -> Any:
    """Lets NumPy's and JAX's numbers, such as a loss, into JSON."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()


def metadata_json(metadata: Mapping[str, Any] | None) -> str:
    try:
        return json.dumps(dict(metadata or {}), default=as_json)
    except (TypeError, ValueError) as error:
        raise Error(f"the metadata cannot be stored as JSON: {error}") from error
