"""Turns the Python package's signatures and docstrings into its reference. Nothing is imported."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

INTRODUCTION = """\
# Python API reference

This page lists every public function and class of the package `tensorferry`.
[Python](python.md) explains how they work together, with examples."""
LONGEST_SIGNATURE = 80


def load_package(folder: Path) -> griffe.Module:
    package = griffe.load("tensorferry", search_paths=[folder], docstring_parser="google")
    assert isinstance(package, griffe.Module)
    return package


def public_objects(parent: griffe.Object, prefix: str = "") -> Iterator[tuple[str, griffe.Object]]:
    """Yields the functions, classes and methods that users may call, each with its dotted name."""
    names = parent.exports if parent.is_module else parent.members
    for name in map(str, names or ()):
        member = parent.members[name]
        if name.startswith("_"):
            continue
        target = member.final_target if isinstance(member, griffe.Alias) else member
        if target.is_function or target.is_class:
            yield prefix + name, target
        if target.is_module or target.is_class:
            yield from public_objects(target, f"{prefix}{name}.")


def parameters_of(function: griffe.Function) -> Iterator[griffe.Parameter]:
    """Yields the parameters without `self`, and with the keywords that `**common: Unpack[...]` stands for."""
    for parameter in function.parameters:
        if isinstance(parameter.annotation, griffe.ExprSubscript) and parameter.name == "common":
            keywords = function.module[str(parameter.annotation.slice)]
            for name, field in keywords.all_members.items():
                if field.is_attribute:
                    kind = griffe.ParameterKind.keyword_only
                    yield griffe.Parameter(name, annotation=field.annotation, kind=kind, default="None")
        elif parameter.name != "self":
            yield parameter


def callable_of(item: griffe.Object) -> griffe.Function | None:
    """Returns what a user calls. A class whose docstring describes no arguments is only ever returned."""
    if isinstance(item, griffe.Function):
        return item
    sections = item.docstring.parsed if item.docstring else []
    has_arguments = any(isinstance(each, griffe.DocstringSectionParameters) for each in sections)
    return item["__init__"] if has_arguments else None


def signature(name: str, item: griffe.Object) -> str:
    function = callable_of(item)
    if function is None:
        bases = ", ".join(map(str, item.bases)) if isinstance(item, griffe.Class) else ""
        return f"class tensorferry.{name}" + (bases and f"({bases})")
    parts: list[str] = []
    for parameter in parameters_of(function):
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is None else f" = {parameter.default}"
        parts.append(f"{parameter.name}: {parameter.annotation}{default}")
    start = name if item.parent and item.parent.is_class else f"tensorferry.{name}"
    start, end = (f"class {start}", "") if item.is_class else (start, f" -> {function.returns}")
    text = f"{start}({', '.join(parts)}){end}"
    if len(text) > LONGEST_SIGNATURE:
        text = f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){end}"
    return re.sub(r"\b_\w+\.", "", text)  # Private modules mean nothing to the reader.


def docstring_blocks(item: griffe.Object) -> Iterator[str]:
    if item.docstring is None:
        raise ValueError(f"{item.path} is public, and has no docstring")
    for section in item.docstring.parsed:
        if isinstance(section, griffe.DocstringSectionText):
            yield re.sub(r"`tensorferry (\w+)`", r"[\g<0>](cli.md#\1)", section.value)
            continue
        is_raises = isinstance(section, griffe.DocstringSectionRaises)
        rows = [
            f"| `{entry.annotation if is_raises else entry.name}` | {' '.join(entry.description.split())} |"
            for entry in section.value
        ]
        header = "raises | when" if is_raises else f"{section.kind.value.removesuffix('s')} | meaning"
        yield "\n".join([f"| {header} |", "|---|---|", *rows])


def package_page(folder: Path) -> str:
    """`folder` holds the package's source."""
    package = load_package(folder)
    assert package.docstring
    blocks = [INTRODUCTION, *package.docstring.value.split("\n\n")[1:]]
    for name, item in public_objects(package):
        level = "###" if item.parent and item.parent.is_class else "##"
        # The tests run the blocks that are marked `python`, and a signature is not a program.
        blocks += [f"{level} {name}", f"```py\n{signature(name, item)}\n```", *docstring_blocks(item)]
    return "\n\n".join(blocks) + "\n"
