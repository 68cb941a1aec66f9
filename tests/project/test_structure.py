"""The source keeps to the folders that docs/architecture.md lists."""

import graphlib
import re
from collections import Counter, defaultdict
from pathlib import PurePath

import pytest

from support.cli import ROOT

TABLE = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
FROM_THE_TOP = re.findall(r"`(\w+)/`", " ".join(TABLE))
SYSTEM_IO = re.compile(r"curl/.*|fcntl\.h|filesystem|fstream|glob\.h|sys/(file|socket|stat|statvfs|vfs)\.h")


def sources(folder):
    files = [file for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cc")]
    assert files
    return files


def includes(folder):
    pattern = re.compile(r'#include ["<](.*?)[">]')
    return [(file, name) for file in sources(folder) for name in pattern.findall(file.read_text())]


def require_no_cycle(edges):
    """`edges` are pairs of a file and a header that it includes, both named from src/."""
    uses = defaultdict(set)
    for file, header in edges:
        uses[PurePath(file).parent] |= {PurePath(header).parent} - {PurePath(file).parent}
    graphlib.TopologicalSorter(uses).prepare()


def test_the_table_has_every_folder():
    assert sorted(FROM_THE_TOP) == sorted(folder.name for folder in (ROOT / "src").iterdir())


def test_no_folder_uses_one_above_it():
    upwards = [
        (file, name)
        for level, folder in enumerate(FROM_THE_TOP)
        for file, name in includes(f"src/{folder}")
        if name.partition("/")[0] in FROM_THE_TOP[:level] or name.startswith("..")
    ]
    assert not upwards


def test_no_folders_or_subfolders_include_each_other():
    edges = [(file.relative_to(ROOT / "src"), name) for file, name in includes("src")]
    edges = [(file, name) for file, name in edges if (ROOT / "src" / name).is_file()]
    require_no_cycle(edges)
    with pytest.raises(graphlib.CycleError):
        require_no_cycle([*edges, ("format/zarr/array.cc", "format/orbax/reader.h")])


def test_a_command_includes_no_other_command():
    crossing = [
        (file, name)
        for file, name in includes("src/ops")
        if name.startswith("ops/") and PurePath(name).parent != file.parent.relative_to(ROOT / "src")
    ]
    assert not crossing


def test_no_folder_holds_more_than_a_fifth_of_the_code():
    lines = Counter()
    for folder in FROM_THE_TOP:
        text = "".join(file.read_text() for file in sources(f"src/{folder}"))
        lines[folder] = len(re.findall(r"(?m)^ *(?!//)\S", text))
    assert max(lines.values()) <= lines.total() / 5, lines


def test_a_family_is_a_data_file():
    # Two letters alone, as in Hy4, are a part of many words.
    families = {re.match(r"[a-z]{3,}|\w+", file.stem)[0] for file in (ROOT / "recipes").glob("*.yaml")} - {
        "layers",
        "libraries",
        "sources",
    }
    # transformers calls one way of scaling the rotary frequencies `llama3`, and config.json has that word.
    words = re.compile("|".join(families), re.IGNORECASE)
    texts = {file: file.read_text().replace('"llama3"', "") for file in sources("src") + sources("include")}
    assert not [(file, found[0]) for file, text in texts.items() if (found := words.search(text))]


def test_only_the_store_touches_files_and_sockets():
    folders = set(FROM_THE_TOP) - {"store", "cli"}  # The program looks for its Python twin.
    assert not [each for name in folders for each in includes(f"src/{name}") if SYSTEM_IO.fullmatch(each[1])]


def test_public_headers_need_only_each_other_and_the_standard_library():
    assert not [each for each in includes("include") if not re.fullmatch(r"\w+|tensorferry/\w+\.h", each[1])]


def test_the_private_functions_of_a_folder_have_different_names():
    """In CI a folder is compiled as one file, where two of one name would silently overload each other."""
    names = Counter()
    for file in (*ROOT.glob("src/**/*.cc"), *ROOT.glob("tests/unit/*.cc")):
        private = re.findall(r"(?ms)^namespace \{$(.*?)^\}  // namespace$", file.read_text())
        functions = re.findall(r"(?m)^[\w\[][^\n(=]*?[ *&]([a-z]\w*)\(", "".join(private))
        names.update({(file.parent.name, name) for name in functions if file.parent.name != "kernel"})
    assert names
    assert [name for name, files in names.items() if files > 1] == []


def test_no_two_types_share_a_name():
    """The linker would silently keep one type's members and containers for both."""
    defined = defaultdict(list)
    for file in (*sources("src"), *sources("include"), *sources("tests")):
        namespaces = []
        for line in file.read_text().splitlines():
            if opened := re.match(r"namespace ([\w:]*) ?\{", line):
                namespaces.append(opened[1])
            elif line.startswith("}  // namespace"):
                namespaces.pop()
            elif (kind := re.match(r"(?:struct|class|enum class) (\w+)(?: [^;]*)?\{", line)) and all(
                namespaces
            ):
                defined["::".join([*namespaces, kind[1]])].append(file.name)
    assert len(defined) > 100
    assert {name: files for name, files in defined.items() if len(files) > 1} == {}
