"""Installs the patches in groups, and remembers which groups the installed MaxText and Tunix do not fit."""

import importlib
import importlib.metadata

from tensorferry._errors import logger
from tensorferry._patch import UnfitError, all_or_nothing

TESTED = {"maxtext": "0.2.7", "google-tunix": "0.1.8"}
ADVICE = f"install the tested release, maxtext=={TESTED['maxtext']}"

_problems: dict[str, str] = {}


def note_version(package: str) -> None:
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = "of no known release"
    if version != TESTED[package]:
        logger.warning("%s is %s, and the launcher was written for %s", package, version, TESTED[package])


def install(group: str) -> None:
    """Installs all patches of the launcher's module of that name, or none of them."""
    try:
        with all_or_nothing():
            importlib.import_module(f"tensorferry.maxtext._{group}").install()
    except (UnfitError, ImportError) as error:
        _problems[group] = str(error)


def problem(*groups: str) -> str:
    """Returns why one of the groups does not fit, or an empty text."""
    return next((_problems[group] for group in groups if group in _problems), "")
