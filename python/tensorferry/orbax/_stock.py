"""Decides what is left to stock Orbax, and says so."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp

from tensorferry._errors import Error, logger
from tensorferry._patch import UnfitError

SIDECAR = "tensorferry.json"

_said: set[object] = set()


class DeclinedError(Error):
    """The engine cannot serve a save or a restore, and has not yet changed anything."""


class ForeignItemError(DeclinedError):
    """An item has leaves, or is stored in a way, that the engine does not know."""


def topic_of(error: Error) -> object:
    """The message about a foreign item names its leaves and its step, and would otherwise come each time."""
    return ForeignItemError if isinstance(error, ForeignItemError) else error.problem


def say_once(subject: object, text: str) -> None:
    if subject not in _said:
        _said.add(subject)
        logger.warning("%s", text)


def give_notice(action: str, reason: str, topic: object) -> None:
    """There is one notice on each topic, also where it concerns saves and restores alike."""
    say_once(topic, f"tensorferry leaves {action} to stock Orbax: {reason}")


@contextlib.contextmanager
def if_orbax_fits(action: str) -> Iterator[None]:
    """Runs a block that installs patches."""
    try:
        yield
    except UnfitError as error:
        give_notice(action, f"{error.problem}, which Orbax {ocp.__version__} lacks", action)


@contextlib.contextmanager
def declining_on_drift() -> Iterator[None]:
    """Runs a block that reads Orbax's private attributes."""
    try:
        yield
    except AttributeError as error:
        raise DeclinedError(f"Orbax {ocp.__version__} differs from the tested release: {error}") from error


def require_known(arguments: list[str]) -> None:
    if arguments:
        raise DeclinedError(f"it does not know Orbax's argument {arguments[0]}")


def folder_of(directory: Any) -> str:
    if ocp.utils.is_pathways_backend():
        raise DeclinedError("under Pathways the shards are on other machines")
    if not isinstance(directory, os.PathLike):
        raise DeclinedError(f"the folder is a {type(directory).__name__}, and no path")
    folder = str(directory)
    if "://" in folder and not folder.startswith(("gs://", "s3://")):
        raise DeclinedError(f"it has no store for {folder.partition('://')[0]!a}")
    if "://" not in folder and not folder.startswith("/"):
        raise DeclinedError("the path is relative")
    return folder


def require_plain(handler: Any) -> None:
    """Raises DeclinedError unless one of Orbax's type handlers keeps its arrays as it does by default."""
    if getattr(handler, "dispatcher", None) is not None:
        raise DeclinedError("the arrays' handler has a dispatcher, as under Pathways")
    if getattr(handler, "_metadata_key", None):
        raise DeclinedError("the arrays' handler has a metadata_key")
