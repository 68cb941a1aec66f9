"""Finds and replaces functions of installed packages, after checking their signatures."""

import contextlib
import functools
import inspect
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry._errors import Error


class UnfitError(Error):
    """The installed release of a package lacks something that a patch needs."""


# Each entry is an owner, a name, and what the name stood for before.
_replaced: list[tuple[Any, str, Any]] = []


def find(name: str) -> Any:
    """Returns the module, class or function with that dotted name."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise UnfitError(f"tensorferry needs {name}: {error}") from error


def replace(owner: str, *functions: Callable[..., Any], takes_all: bool = False) -> None:
    """Replaces the function of the same name in the module or class `owner` with each of `functions`.

    A replacement takes any of the original's parameters by name. A parameter `stock` gets the original.
    A parameter `proceed` gets a function that makes the original call, with its keywords changing arguments.
    A parameter `unknown` gets the names of the arguments that the replacement does not take, and that were
    not left at their defaults. With `takes_all`, an original that has further parameters does not fit.
    """
    for function in functions:
        name = f"{owner}.{function.__name__}"
        if takes_all:
            require_all_taken(name, function)
        patched = _patched(name, function)
        _replaced.append((find(owner), function.__name__, find(name)))
        setattr(find(owner), function.__name__, patched)


def require_all_taken(name: str, function: Callable[..., Any]) -> None:
    """Raises UnfitError if the function with that dotted name has a parameter that `function` lacks."""
    taken = inspect.signature(function).parameters
    if further := [key for key in inspect.signature(find(name)).parameters if key not in taken]:
        raise UnfitError(f"tensorferry does not know the parameter {further[0]} of {name}")


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """Undoes the block's replacements if it raises."""
    start = len(_replaced)
    try:
        yield
    except BaseException:
        while len(_replaced) > start:
            setattr(*_replaced.pop())
        raise


def _patched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    stock = find(name)
    signature = inspect.signature(stock)
    wanted = inspect.signature(function).parameters
    if lacking := sorted(wanted.keys() - signature.parameters.keys() - {"stock", "proceed", "unknown"}):
        raise UnfitError(f"tensorferry needs {name} to take {', '.join(lacking)}")

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        unknown = [
            key
            for key, value in given.arguments.items()
            if key not in wanted and value is not signature.parameters[key].default
        ]
        given.apply_defaults()

        def proceed(**changes: Any) -> Any:
            if lacking := sorted(changes.keys() - signature.parameters.keys()):
                raise UnfitError(f"tensorferry needs {name} to take {', '.join(lacking)}")
            changed = inspect.BoundArguments(signature, OrderedDict(given.arguments | changes))
            return stock(*changed.args, **changed.kwargs)

        offered = given.arguments | {"stock": stock, "proceed": proceed, "unknown": unknown}
        return function(**{key: offered[key] for key in wanted})

    @functools.wraps(stock)
    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_and_await if inspect.iscoroutinefunction(stock) else call
