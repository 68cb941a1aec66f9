"""Runs a script or a module as Python would, with the hook installed."""

import runpy
import sys
import types
import zipfile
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
    _run(sys.argv[0], is_module)
    return 0


def _run(name: str, is_module: bool) -> None:
    """Unlike runpy's public functions, this leaves the program in `__main__` for its exit handlers."""
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    script = Path(name).absolute()
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    elif script.is_dir() or zipfile.is_zipfile(script):
        runpy.run_path(str(script), run_name="__main__")
    else:
        # Python has put the working folder first for this module, and would have put the script's there.
        if not sys.flags.safe_path:
            sys.path[0] = str(script.resolve().parent)
        program.__file__ = str(script)
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(program))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
