"""The package's exceptions and logger."""

import logging
from collections.abc import Collection

logger = logging.getLogger("tensorferry")


# These fixes name keyword arguments. The MaxText launcher replaces them with ones that name its flags.
FIXES = dict(
    partial="if that is meant, pass partial=True: what is absent then keeps its initial value",
    allow="start it as it was trained, or, if the change is meant, pass allow_changed={names}",
    new_adapter="to train a new adapter on these weights, pass them as weights_path, "
    "in a run with a folder of its own",
    base="pass the base as hf_path or weights_path",
    conversion="pass conversion_fn, a function from a dict of its tensors to the nested state; "
    "or, for a Hugging Face model, pass it as hf_path",
)


class Error(Exception):
    """The base class of tensorferry's errors. Its message joins `problem`, `cause` and `fix`.

    Attributes:
        kind: `"invalid"`, `"mismatch"`, `"damaged"`, `"io"` or `"cancelled"`.
        problem: What went wrong.
        cause: The likely cause, or an empty string.
        fix: What to do about it, or an empty string.
    """

    kind = "invalid"

    def __init__(self, problem: str = "", cause: str = "", fix: str = "") -> None:
        super().__init__(problem + (cause and f"\n\nlikely cause: {cause}") + (fix and f"\n\nfix: {fix}"))
        self.problem, self.cause, self.fix = problem, cause, fix


class MismatchError(Error):
    """The checkpoint's tensors do not match the target's."""

    kind = "mismatch"


class DamagedError(Error):
    """Stored bytes are missing or truncated, or fail their checksum."""

    kind = "damaged"


def error_of(kind: str, problem: str, cause: str, fix: str) -> Error:
    error = dict(mismatch=MismatchError, damaged=DamagedError).get(kind, Error)(problem, cause, fix)
    error.kind = kind
    return error


def fields_of(error: BaseException, subject: str) -> tuple[str, str, str, str]:
    """Returns the arguments of `error_of` that repeat `error` with `subject` in front."""
    own = error if isinstance(error, Error) else Error(str(error))
    return own.kind, f"{subject}: {own.problem}", own.cause, own.fix


class Routine(str):
    """A note on an adaptation that is a matter of course."""


def report(notes: Collection[str]) -> None:
    """Logs the routine notes in one line, and each of the others as a warning."""
    for note in notes:
        if not isinstance(note, Routine):
            logger.warning("%s", note)
    if routine := [note for note in notes if isinstance(note, Routine)]:
        logger.info("%s", "; ".join(routine))
