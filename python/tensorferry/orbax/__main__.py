"""Runs a script or a module as Python would, with the hook installed."""

import runpy
import sys
from pathlib import Path

from tensorferry._errors import Error
from tensorferry.orbax import install

USAGE = """usage: python -m tensorferry.orbax SCRIPT [ARGS...]
       python -m tensorferry.orbax -m MODULE [ARGS...]"""


def main(words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    is_module = words[:1] == ["-m"]
    sys.argv = words[is_module:]
    try:
        if not sys.argv or sys.argv[0].startswith("-"):
            raise Error(f"name a script or a module\n\n{USAGE}")
        if not is_module and not Path(sys.argv[0]).exists():
            raise Error(f"there is no script {sys.argv[0]!r}", fix="for a module, put -m before its name")
        install()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return 0
    # Python has put the working folder first for this module, and would have put the script's there.
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
