"""The source keeps to the rooms that docs/architecture.md lists."""

import re
from collections import Counter

from support.cli import ROOT

TABLE = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
FROM_THE_TOP = re.findall(r"`(\w+)/`", " ".join(TABLE))
SYSTEM_IO = re.compile(r"curl/.*|fcntl\.h|filesystem|fstream|glob\.h|sys/(file|socket|stat|statvfs|vfs)\.h")


def includes(folder):
    files = [file for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cc")]
    assert files
    return [
        (file, name) for file in files for name in re.findall(r'#include ["<](.*?)[">]', file.read_text())
    ]


def test_the_table_has_every_room():
    assert sorted(FROM_THE_TOP) == sorted(room.name for room in (ROOT / "src").iterdir())


def test_no_room_uses_one_above_it():
    upwards = [
        (file, name)
        for level, room in enumerate(FROM_THE_TOP)
        for file, name in includes(f"src/{room}")
        if name.partition("/")[0] in FROM_THE_TOP[:level] or name.startswith("..")
    ]
    assert not upwards


def test_only_the_store_touches_files_and_sockets():
    rooms = set(FROM_THE_TOP) - {"store", "cli"}  # The program looks for its Python twin.
    assert not [each for room in rooms for each in includes(f"src/{room}") if SYSTEM_IO.fullmatch(each[1])]


def test_public_headers_need_only_each_other_and_the_standard_library():
    assert not [each for each in includes("include") if not re.fullmatch(r"\w+|tensorferry/\w+\.h", each[1])]


def test_the_private_functions_of_a_folder_have_different_names():
    """A folder is compiled as one file, where two of one name would overload each other without a word."""
    names = Counter()
    for file in (*ROOT.glob("src/**/*.cc"), *ROOT.glob("tests/unit/*.cc")):
        private = re.findall(r"(?ms)^namespace \{$(.*?)^\}  // namespace$", file.read_text())
        functions = re.findall(r"(?m)^[\w\[][^\n(=]*?[ *&]([a-z]\w*)\(", "".join(private))
        names.update({(file.parent.name, name) for name in functions if file.parent.name != "kernel"})
    assert names
    assert [name for name, files in names.items() if files > 1] == []
