"""The public names, their parameters and their fields are those in surface.txt, which may only grow."""

import dataclasses
import inspect
import pickle
import re
import typing
from pathlib import Path

import pytest

import tensorferry
import tensorferry.maxtext
from support import cli

PROTOCOLS = {"__enter__", "__exit__", "__array__", "__getitem__", "__len__"}


def parameters_of(function):
    """With the keywords that `**common` stands for, and without types."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.VAR_KEYWORD:
            (keywords,) = typing.get_args(each.annotation)
            parameters += [
                inspect.Parameter(name, each.KEYWORD_ONLY, default=None) for name in keywords.__annotations__
            ]
        else:
            parameters.append(each.replace(annotation=each.empty))
    return parameters


def lines_of_function(name, function):
    """A keyword has a line of its own, as the order of keywords is no promise."""
    parameters = parameters_of(function)
    yield f"{name}({', '.join(str(each) for each in parameters if each.kind != each.KEYWORD_ONLY)})"
    yield from sorted(f"{name}(*, {each})" for each in parameters if each.kind == each.KEYWORD_ONLY)


def lines_of_class(name, kind):
    yield f"class {name}({kind.__base__.__name__})"
    if kind is tensorferry.CheckpointManager:  # The others are only handed out.
        yield from lines_of_function(name, kind)
    members = (
        {field.name: None for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    )
    for key, member in sorted((members | vars(kind)).items()):
        if key in PROTOCOLS or not key.startswith("_"):
            yield from lines_of_function(f"{name}.{key}", member) if callable(member) else [f"{name}.{key}"]


def test_the_surface_is_the_listed_one():
    lines = []
    for name in tensorferry.__all__:
        thing = getattr(tensorferry, name)
        if inspect.ismodule(thing):
            lines += [
                line
                for each in thing.__all__
                for line in lines_of_function(f"{name}.{each}", getattr(thing, each))
            ]
            continue
        lines += (lines_of_class if inspect.isclass(thing) else lines_of_function)(name, thing)
    sources = typing.get_args(tensorferry.Loaded.__annotations__["source"])
    lines += [f"Loaded.source == {source!r}" for source in sources]
    assert lines == (Path(__file__).parent / "surface.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    public = {name for name in vars(tensorferry) if not name.startswith("_")}
    assert public == {*tensorferry.__all__, "maxtext"}
    assert [name for name in vars(tensorferry.maxtext) if not name.startswith("_")] == []
    assert tensorferry.__version__ in cli.run("--version").stdout


def test_errors_go_by_their_public_names():
    assert b"tensorferry._" not in pickle.dumps(tensorferry.MismatchError("text"))


@pytest.mark.parametrize("command", ["convert", "inspect", "check", "diff", "verify", "generate"])
def test_each_flag_of_a_command_is_a_keyword(command):
    flags = re.findall(r"^ +(?:-\w, ?)?--([a-z-]+)", cli.run(command, "--help").stdout, re.MULTILINE)
    keywords = {each.name for each in parameters_of(getattr(tensorferry, command))}
    assert {flag.replace("-", "_") for flag in flags} - keywords == {"help", "json", "quiet"}
