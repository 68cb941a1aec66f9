"""Finds and replaces functions of the installed MaxText and Tunix, after checking their signatures."""

import functools
import importlib.metadata
import inspect
import pkgutil
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tensorferry._errors import Error, logger

TESTED = {"maxtext": "0.2.7", "google-tunix": "0.1.8"}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _unfit(problem: str) -> Error:
    installed = ", ".join(f"{package} {_version(package) or 'absent'}" for package in TESTED)
    return Error(
        f"{problem}\n\ninstalled: {installed}",
        fix="install the tested versions, "
        + " and ".join(f"{package}=={version}" for package, version in TESTED.items())
        + " (the second only for fine-tuning)",
    )


def check_versions(with_tunix: bool) -> None:
    find("maxtext.common.checkpointing")
    for package in TESTED if with_tunix else ["maxtext"]:
        if _version(package) != TESTED[package]:
            logger.warning("%s is %s, and %s was tested", package, _version(package), TESTED[package])


def find(name: str) -> Any:
    """Returns the module, class or function with that dotted name."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _unfit(f"the launcher needs {name}: {error}") from error


def replace(owner: str, *functions: Callable[..., Any]) -> None:
    """Replaces the function of the same name in the module or class `owner` with each of `functions`.

    A replacement takes any of the original's parameters by name. A parameter `stock` gets the original.
    A parameter `proceed` gets a function that makes the original call, with its keywords changing arguments.
    """
    for function in functions:
        setattr(find(owner), function.__name__, _patched(f"{owner}.{function.__name__}", function))


def _patched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    stock = find(name)
    signature = inspect.signature(stock)
    wanted = inspect.signature(function).parameters
    if lacking := sorted(wanted.keys() - signature.parameters.keys() - {"stock", "proceed"}):
        raise _unfit(f"the launcher needs {name} to take {', '.join(lacking)}")

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()

        def proceed(**changes: Any) -> Any:
            if lacking := sorted(changes.keys() - signature.parameters.keys()):
                raise _unfit(f"the launcher needs {name} to take {', '.join(lacking)}")
            changed = inspect.BoundArguments(signature, OrderedDict(given.arguments | changes))
            return stock(*changed.args, **changed.kwargs)

        offered = given.arguments | {"stock": stock, "proceed": proceed}
        return function(**{key: offered[key] for key in wanted})

    return call
