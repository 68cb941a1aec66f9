"""Checks the arguments of the public functions, and gives them the forms that the extension takes."""

import functools
import json
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

from tensorferry import _core
from tensorferry._errors import Error

PathLike: TypeAlias = str | os.PathLike[str]
Size: TypeAlias = int | str
Step: TypeAlias = int | Literal["latest"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
# Any other number is at least 0.
COUNTS = ("threads", "max_tokens", "_to_keep", "_period", "_interval_steps")


def _fits(value: Any, hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    if kind in (types.UnionType, typing.Union):
        return any(_fits(value, each) for each in typing.get_args(hint))
    if kind is Literal:
        return isinstance(value, str) and value in typing.get_args(hint)
    # NumPy's and JAX's scalars serve as numbers and as truth values.
    number = value.item() if getattr(value, "shape", None) == () else value
    if kind is int:
        return isinstance(number, int) and not isinstance(number, bool)
    if kind in (float, bool):
        return isinstance(number, int | float)
    if kind is Mapping:
        return hasattr(value, "keys")
    if isinstance(kind, type) and kind is not str and issubclass(kind, Iterable):
        return isinstance(value, Iterable) and not isinstance(value, str)
    return kind is Any or isinstance(value, kind)


def _described(hint: Any) -> str:
    kind, parts = typing.get_origin(hint), typing.get_args(hint)
    if kind in (types.UnionType, typing.Union, Literal):
        return " | ".join(map(repr if kind is Literal else _described, parts))
    return "None" if hint is types.NoneType else hint.__name__ if isinstance(hint, type) else str(hint)


def check_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Raises a TypeError or ValueError that names any argument which `function`'s annotations rule out.

    A collective call does this under `on_all_processes`, so that no process waits for one that has given up.
    """
    hints = dict(function.__annotations__)
    for keywords in typing.get_args(hints.pop("common", None)):
        hints |= keywords.__annotations__
    for name, value in arguments.items():
        if name not in hints and name not in function.__code__.co_varnames + function.__code__.co_cellvars:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if not _fits(value, hint := hints.get(name, Any)):
            raise TypeError(f"{name} is {_described(hint)}, not a {type(value).__name__}")
        is_number = {int, float} & {hint, *typing.get_args(hint)} and hasattr(value, "__float__")
        least, limit = int(name.endswith(COUNTS)), 2 ** (31 if name == "threads" else 63)
        if is_number and not (least <= float(value) < limit or value == float("inf")):
            raise ValueError(f"{name} is at least {least} and less than {limit}, not {value}")
        if hint == PathLike and value == "":
            raise ValueError(f"{name} is empty")


def checked(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        check_arguments(function, dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs)
        return function(*args, **kwargs)

    return call


def number_of(step: Step | None) -> int | None:
    """Returns None for the newest step."""
    return None if isinstance(step, str) else step


def text_of(path: PathLike | None) -> str:
    return "" if path is None else os.fspath(path)


def absolute(path: str) -> str:
    return path if "://" in path else str(Path(path).resolve())


def bytes_in(argument: str, size: Size | None) -> int:
    """Returns 0 for None."""
    try:
        return 0 if size is None else _core.parse_memory(str(size))
    except Error as error:
        raise ValueError(f"{argument}={size!r}: {error.problem}") from None


def resources(memory: Size | None, threads: int | None) -> _core.Resources:
    return _core.Resources(str(bytes_in("memory", memory) or ""), operator.index(threads or 0))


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
        raise type(error)(f"the metadata cannot be stored as JSON: {error}") from None
