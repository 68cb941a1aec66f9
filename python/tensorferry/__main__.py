"""`python -m tensorferry` is the program, with the flags that need Python.

The native program hands such a command over to this one. What serves a flag is supplied in `extend()`, in
src/python/module.cc.
"""

import contextlib
import sys

from tensorferry import _core


def main() -> None:
    # Only the result belongs on stdout, and Ray prints its news of lost workers there.
    with contextlib.redirect_stdout(sys.stderr):
        sys.exit(_core.run_program(sys.argv[1:]))


if __name__ == "__main__":
    main()
