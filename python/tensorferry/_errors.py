"""What the package raises."""


class Error(Exception):
    """The base of all errors. The message says what is wrong, the likely cause, and the fix."""


class MismatchError(Error):
    """The checkpoint's tensors are not those that the target has."""


class DamagedError(Error):
    """Stored bytes are missing, cut short, or fail their checksum."""
