"""The program's commands as functions. Each takes its flags as keywords, and returns its JSON."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from tensorferry import _core
from tensorferry._options import PathLike, Size, checked, text_of


class Common(TypedDict, total=False):
    step: int | None
    item: str | None
    config: PathLike | None
    model: str | None
    recipe: PathLike | None
    memory: Size | None
    threads: int | None
    scratch: PathLike | None


class WithAdapter(Common, total=False):
    adapter: PathLike | None
    lora_alpha: float | None
    quantize: str | None
    allow: str | Iterable[str] | None


def _repeated(name: str, words: str | Iterable[str] | None) -> list[str] | None:
    listed = [words] if isinstance(words, str) else list(words or ())
    if not all(isinstance(word, str) for word in listed):
        raise TypeError(f"{name} is a string or a list of strings")
    return listed or None


def _words(command: str, paths: Iterable[PathLike], options: Mapping[str, Any]) -> list[str]:
    words = [command]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            text = os.fspath(each) if isinstance(each, os.PathLike) else str(each)
            # After a bare `=`, the parser would take the next word.
            words += [flag] if each is True else [f"{flag}={text}"] if text else [flag, ""]
    return [*words, "--", *map(text_of, paths)]


def _run(command: str, arguments: Mapping[str, Any], *positional: str) -> dict[str, Any]:
    """Runs `command` with a function's `arguments`. Those that `positional` does not name become flags."""
    options = {**arguments, **arguments.get("common", {}), "common": None}
    options |= {name: _repeated(name, options.get(name)) for name in ("allow", "drop")}
    paths = [path for name in positional if (path := options.pop(name)) is not None]
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    if problem := _core.usage_problem(_words(command, paths, given)):
        for name, value in given.items():
            others = {key: given[key] for key in given if key != name}
            if _core.usage_problem(_words(command, paths, others)) != problem:
                raise ValueError(f"{name}={value!r}: {problem}")
        raise ValueError(problem)
    return dict(json.loads(_core.run_command(_words(command, paths, given))))


@checked
def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    layout: str | None = None,
    dtype: str | None = None,
    params_only: bool = False,
    multimodal: bool = False,
    drop: str | Iterable[str] | None = None,
    tokenizer: PathLike | None = None,
    compress: str | None = None,
    zarr: int | None = None,
    no_ocdbt: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    ray: str | None = None,
    **common: Unpack[WithAdapter],
) -> dict[str, Any]:
    """Converts between Hugging Face, MaxText, Orbax and safetensors."""
    return _run("convert", locals(), "src", "dst")


@checked
def inspect(path: PathLike, *, digest: bool = False, **common: Unpack[Common]) -> dict[str, Any]:
    """Lists a checkpoint's tensors."""
    return _run("inspect", locals(), "path")


@checked
def check(
    path: PathLike, *, against: PathLike | None = None, layout: str | None = None, **common: Unpack[Common]
) -> dict[str, Any]:
    """Finds damage, NaN and Inf, or why a model will not load it. The answer is in `ok`."""
    return _run("check", locals(), "path")


@checked
def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    **common: Unpack[Common],
) -> dict[str, Any]:
    """Compares two checkpoints across formats and layouts. The answer is in `equal`."""
    return _run("diff", locals(), "a", "b")


def _listed(ids: Iterable[int] | None) -> str | None:
    return (
        None if ids is None else ",".join(str(each.item() if hasattr(each, "item") else each) for each in ids)
    )


@checked
def verify(
    path: PathLike,
    *,
    logits: PathLike | None = None,
    against: PathLike | None = None,
    ids: Iterable[int] | None = None,
    atol: float | None = None,
    max_kl: float | None = None,
    plot: PathLike | None = None,
    **common: Unpack[WithAdapter],
) -> dict[str, Any]:
    """Proves a checkpoint by its logits. The answer is in `ok`, and the culprit in `first_bad_layer`."""
    return _run("verify", locals() | dict(ids=_listed(ids)), "path")


@checked
def generate(
    path: PathLike,
    *,
    prompt: str | None = None,
    ids: Iterable[int] | None = None,
    max_tokens: int | None = None,
    tokenizer: PathLike | None = None,
    **common: Unpack[WithAdapter],
) -> dict[str, Any]:
    """Decodes greedily. The new tokens are in `ids`, and after a `prompt` their `text` too."""
    return _run("generate", locals() | dict(ids=_listed(ids)), "path")


@checked
def recipes(name: str | None = None) -> dict[str, Any]:
    """Lists the model families, or gives the text of one's recipe."""
    return _run("recipes", locals(), "name")
