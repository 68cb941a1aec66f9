"""Gives a run the tokenizer of its model, and finds the tokenizer and chat template that it trains with."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tensorferry import _core
from tensorferry._errors import logger
from tensorferry._patch import find
from tensorferry.maxtext._arithmetic import Flags

CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
PROBE = "The ferry's 1,024 crossings:\n\tdef row(oars): return \u6e21\u3057\u8239 + \u00dcberfahrt"
# Each is removed at exit.
_copies: list[tempfile.TemporaryDirectory[str]] = []


def flags_for(
    files: dict[str, bytes], source: _core.Checkpoint, flags: Flags, given: Collection[str]
) -> Flags:
    """Returns the flags that name the tokenizer among the `files` of `source`, unless the user named one."""
    own = {name: content for name, content in files.items() if _core.is_of_tokenizer(name)}
    path, base = str(flags.get("tokenizer_path")), str(flags.get("load_parameters_path") or "/")
    is_gone = (
        "run.flags" in source.provenance and path.startswith(("/", ".", base)) and not Path(path).exists()
    )
    is_named = ("tokenizer_path" in given and not is_gone) or str(flags["model_name"]).endswith("-Instruct")
    is_other_kind = "tokenizer_type" in given and flags["tokenizer_type"] != "huggingface"
    if is_named or is_other_kind or not own.keys() & {"tokenizer.json", CONFIG}:
        return {}
    place = source.path
    # transformers opens no URL, and retention may remove a step.
    if not source.is_safetensors or "://" in place:
        _copies.append(tempfile.TemporaryDirectory())
        place = _copies[-1].name
        _write(own | {name: files[name] for name in files.keys() & {"config.json"}}, place)
    return dict(tokenizer_type="huggingface", tokenizer_path=place)


def as_trained(files: dict[str, bytes], config: Any, given: Collection[str]) -> dict[str, bytes]:
    """Returns the model's `files` with the tokenizer and the template of the run."""
    tokenizes = config.dataset_type != "synthetic" and (config.tokenize_train_data or config.use_sft)
    own = {name: content for name, content in files.items() if _core.is_of_tokenizer(name)}
    if tokenizes or "tokenizer_path" in given:
        files = {name: files[name] for name in files.keys() - own.keys()} | _used(own, config, tokenizes)
    if not (template := _template(config)):
        return dict(files)
    files = {name: content for name, content in files.items() if "chat_template" not in name}
    if b'"chat_template"' in files.get(CONFIG, b""):
        settings = json.loads(files[CONFIG]) | dict(chat_template=template)
        files[CONFIG] = json.dumps(settings, indent=2).encode()
    return files | {TEMPLATE: template.encode()}


def _used(own: dict[str, bytes], config: Any, tokenizes: bool) -> dict[str, bytes]:
    """Returns the files with which transformers tokenizes as the run does. They may be the model's `own`."""
    path = str(config.tokenizer_path)
    if Path(path).is_dir():
        return _core.tokenizer_files(path) or own
    if not tokenizes:
        return own
    if config.tokenizer_type == "huggingface" or config.dataset_type == "hf":
        load = find("transformers.AutoTokenizer").from_pretrained
        return _saved(
            load(path, token=config.hf_access_token, trust_remote_code=config.tokenizer_trust_remote_code)
        )
    # MaxText's own file says nothing of special tokens or a template, so it is matched with a set that does.
    build = find("maxtext.input_pipeline.tokenizer.build_tokenizer")
    expected = build(path, config.tokenizer_type, False, False, None).encode(PROBE)
    for files in (
        own,
        *(_sentencepiece_sets(path, config) if config.tokenizer_type == "sentencepiece" else ()),
    ):
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError, ValueError, ImportError):
            _write(files, folder)
            tokenizer = find("transformers.AutoTokenizer").from_pretrained(folder)
            if tokenizer.encode(PROBE, add_special_tokens=False) == list(expected):
                return files if files is own else _saved(tokenizer)
    logger.warning("the steps hold no tokenizer, since transformers has none that equals %r", path)
    return {}


def _sentencepiece_sets(path: str, config: Any) -> Iterator[dict[str, bytes]]:
    """Yields a model of SentencePiece with the settings of each class that transformers reads one with."""
    content = find("etils.epath.Path")(path).read_bytes()
    model = find("sentencepiece.SentencePieceProcessor")(model_proto=content)
    ids = dict(
        bos_token=model.bos_id(), eos_token=model.eos_id(), unk_token=model.unk_id(), pad_token=model.pad_id()
    )
    settings = {name: model.id_to_piece(number) for name, number in ids.items() if number >= 0}
    for name in ("LlamaTokenizer", "GemmaTokenizer"):
        fields = settings | dict(tokenizer_class=name, add_bos_token=config.add_bos, add_eos_token=False)
        yield {"tokenizer.model": content, CONFIG: json.dumps(fields).encode()}


def _write(files: dict[str, bytes], folder: str) -> None:
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes(content)


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return _core.tokenizer_files(folder)


def _template(config: Any) -> str:
    """Only the `grain` pipeline ignores chat_template_path."""
    if config.chat_template or config.dataset_type == "grain" or not config.chat_template_path:
        return str(config.chat_template or "")
    load = find("maxtext.input_pipeline.instruction_data_processing.load_chat_template_from_file")
    return str(load(config.chat_template_path) or "")
