"""What the package raises and logs."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("tensorferry")


class Error(Exception):
    """The base of all errors. The message says what is wrong, the likely cause, and the fix."""


class MismatchError(Error):
    """The checkpoint's tensors are not those that the target has."""


class DamagedError(Error):
    """Stored bytes are missing, cut short, or fail their checksum."""


def report(notes: Iterable[str]) -> None:
    for note in notes:
        logger.warning("%s", note)
