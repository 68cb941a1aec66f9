"""The program's commands as functions. Each takes its flags as keywords, and returns its JSON."""

import json
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from tensorferry import _core
from tensorferry._live import Call, Weight, convert_tree, stream_weights
from tensorferry._options import PathLike, Size, Step, check_arguments, checked, text_of

ONLY_FOR_TREES = ("lora", "processes")
ONLY_FOR_FILES = dict(
    step="it is not a run",
    average="it is not a run",
    item="pass the part of the tree that you mean",
    resume="nothing shows that an earlier attempt had the same values",
    ray="Ray's workers cannot read it",
)


class Common(TypedDict, total=False):
    step: Step | None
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


def _with_common(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a function's `arguments` with the keywords that `**common` has collected among them."""
    own = {name: value for name, value in arguments.items() if name != "common"}
    return own | dict(arguments.get("common", {}))


def _command_line(command: str, arguments: Mapping[str, Any], *positional: str) -> list[str]:
    """Those of a function's `arguments` that `positional` does not name become flags."""
    options = _with_common(arguments)
    options |= {name: _repeated(name, options.get(name)) for name in ("allow", "drop")}
    paths = [path for name in positional if (path := options.pop(name)) is not None]
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    if problem := _core.usage_problem(_words(command, paths, given)):
        for name, value in given.items():
            others = {key: given[key] for key in given if key != name}
            if _core.usage_problem(_words(command, paths, others)) != problem:
                raise ValueError(f"{name}={value!r}: {problem}")
        raise ValueError(problem)
    return _words(command, paths, given)


def _run(command: str, arguments: Mapping[str, Any], *positional: str) -> dict[str, Any]:
    return dict(json.loads(_core.run_command(_command_line(command, arguments, *positional))))


def _call_on(tree: Any, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Call:
    """Returns what converts a tree in memory with the other `arguments` of `function`."""
    options = _with_common(arguments)
    check_arguments(function, dict(processes=options["processes"]))

    def words() -> list[str]:
        check_arguments(function, options)
        for name, reason in ONLY_FOR_FILES.items():
            if options.get(name) is not None and options[name] is not False:
                raise ValueError(f"{name} does not apply to a tree in memory: {reason}")
        flags = {name: value for name, value in options.items() if name not in ("tree", *ONLY_FOR_TREES)}
        # The parser wants two paths. Neither placeholder is ever opened.
        return _command_line("convert", dict(dst="memory") | flags | dict(src="memory"), "src", "dst")

    return Call(tree, options["lora"], options["processes"], words, options.get("to"))


def convert(
    src: Any,
    dst: PathLike,
    *,
    to: str | None = None,
    layout: str | None = None,
    dtype: str | None = None,
    scheme: str | None = None,
    average: str | Iterable[int] | None = None,
    vocab_size: int | None = None,
    params_only: bool = False,
    multimodal: bool = False,
    text_only: bool = False,
    drop: str | Iterable[str] | None = None,
    tokenizer: PathLike | None = None,
    compress: str | None = None,
    zarr: int | None = None,
    no_ocdbt: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    ray: str | None = None,
    lora: Any = None,
    processes: Sequence[int] | None = None,
    **common: Unpack[WithAdapter],
) -> dict[str, Any]:
    """Converts a checkpoint, or a tree in memory, between Hugging Face, MaxText, Orbax and safetensors.

    The keywords that are not listed here are the flags of `tensorferry convert`, and the result is its JSON
    report. With a tree under `jax.distributed`, every process makes the call, process 0 writes `dst`, and
    all return the report.

    Args:
        src: A path, or any tree that `save` accepts. A tree needs `config` or `model`, and gives the same
            output as saving it and converting that checkpoint.
        dst: A new folder, or one `.safetensors` file.
        average: A list of the steps to average, or text such as `"last:4"`.
        lora: For a tree with LoRA factors: their `qwix.LoraRule`, or the `lora` field of the result of
            `load_state`.
        processes: For a tree: the `jax.process_index()` of each process that makes the call, if not all of
            them do.
    """
    arguments = _with_common(locals())
    if not isinstance(src, str | os.PathLike):
        return convert_tree(_call_on(src, convert, arguments))
    check_arguments(convert, arguments)
    if src == "":
        raise ValueError("src is empty")
    for name in ONLY_FOR_TREES:
        if arguments.pop(name) is not None:
            raise ValueError(f"{name} is for a tree in memory, and src is a path")
    if not isinstance(average, str):
        arguments["average"] = _listed(average)
    return _run("convert", arguments, "src", "dst")


def hf_weights(
    tree: Any,
    *,
    config: PathLike | None = None,
    model: str | None = None,
    recipe: PathLike | None = None,
    dtype: str | None = None,
    multimodal: bool = False,
    text_only: bool = False,
    drop: str | Iterable[str] | None = None,
    allow: str | Iterable[str] | None = None,
    lora: Any = None,
    adapter: PathLike | None = None,
    lora_alpha: float | None = None,
    quantize: str | None = None,
    memory: Size | None = None,
    threads: int | None = None,
    scratch: PathLike | None = None,
    processes: Sequence[int] | None = None,
) -> Generator[Weight, None, None]:
    """Yields the tensors that `convert(tree, dst, to="hf")` would write, as pairs of a name and an array.

    Each array is a new NumPy array. The call itself checks the tree against its model, and each tensor is
    checked for NaN and Inf before it is yielded. Do not change or donate the tree's arrays until you have
    taken the last tensor.

    If the tree is sharded over processes, all of them must make the call and iterate together. Each gets
    every tensor in full, in the same order. The keywords that are not listed here are the flags of
    `tensorferry convert`.

    Args:
        tree: Any tree that `save` accepts. It needs `config` or `model`.
        lora: For a tree with LoRA factors: their `qwix.LoraRule`, or the `lora` field of the result of
            `load_state`.
        processes: The `jax.process_index()` of each process that makes the call, if not all of them do.
    """
    return stream_weights(_call_on(tree, hf_weights, locals()))


@checked
def steps(run: PathLike) -> dict[str, Any]:
    """Lists the steps of a training run, oldest first.

    The result is the JSON report of `tensorferry steps`, with the list in its field `steps`.
    """
    return _run("steps", locals(), "run")


@checked
def inspect(
    path: PathLike, *, digest: bool = False, stats: bool = False, **common: Unpack[Common]
) -> dict[str, Any]:
    """Lists a checkpoint's tensors.

    The keywords are the flags of `tensorferry inspect`, and the result is its JSON report.
    """
    return _run("inspect", locals(), "path")


@checked
def check(
    path: PathLike, *, against: PathLike | None = None, layout: str | None = None, **common: Unpack[Common]
) -> dict[str, Any]:
    """Finds damage, NaN and Inf, or explains why a checkpoint does not load.

    The keywords are the flags of `tensorferry check`, and the result is its JSON report. The field `ok`
    holds the answer.
    """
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
    """Compares two checkpoints, across formats and layer layouts.

    The keywords are the flags of `tensorferry diff`, and the result is its JSON report. The field `equal`
    holds the answer.
    """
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
    """Runs a checkpoint on the CPU, and compares its logits with a reference.

    The keywords are the flags of `tensorferry verify`, and the result is its JSON report. The field `ok`
    holds the answer, and `first_bad_layer` says where a difference begins.
    """
    return _run("verify", locals() | dict(ids=_listed(ids)), "path")


@checked
def generate(
    path: PathLike,
    *,
    prompt: str | None = None,
    chat: bool = False,
    ids: Iterable[int] | None = None,
    max_tokens: int | None = None,
    tokenizer: PathLike | None = None,
    **common: Unpack[WithAdapter],
) -> dict[str, Any]:
    """Generates tokens on the CPU with greedy decoding, as a quick test of a checkpoint.

    The keywords are the flags of `tensorferry generate`, and the result is its JSON report. The field `ids`
    holds the new tokens. If a `prompt` was given, `text` holds them as text.
    """
    return _run("generate", locals() | dict(ids=_listed(ids)), "path")


@checked
def recipes(name: str | None = None) -> dict[str, Any]:
    """Lists the model families, or returns the recipe that `name` selects.

    The result is the JSON report of `tensorferry recipes`.
    """
    return _run("recipes", locals(), "name")
