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
    """Converts between Hugging Face, MaxText, Orbax and safetensors.

    `src` is a path, or any tree that `save` takes. A tree gives what saving it and converting that checkpoint
    would, and needs `config` or `model` to say which model it is. If it has LoRA factors, `lora` is their
    qwix.LoraRule or the record that `load_state` returns.

    `average` is the numbers of some steps of the run `src`, or text such as "last:4".

    Under jax.distributed every process passes its part of the tree, the first writes `dst`, and all return
    the report. If only some make the call, `processes` lists their `jax.process_index()`.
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
    """Yields the name and a new NumPy array of each tensor that `convert(tree, dst, to="hf")` would write.

    The keywords are those of `convert`. The tree is checked against its model by this call, and each tensor
    for NaN and Inf before it is yielded. Do not change or donate the tree's arrays until the last is taken.

    If the tree is sharded over processes, all of them make the call and take the tensors in step. Each gets
    every tensor whole, in the same order.
    """
    return stream_weights(_call_on(tree, hf_weights, locals()))


@checked
def steps(run: PathLike) -> dict[str, Any]:
    """Lists a run's steps, the oldest first, in `steps`."""
    return _run("steps", locals(), "run")


@checked
def inspect(
    path: PathLike, *, digest: bool = False, stats: bool = False, **common: Unpack[Common]
) -> dict[str, Any]:
    """Lists a checkpoint's tensors. With `stats` it measures each, and each layer."""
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
    chat: bool = False,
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
