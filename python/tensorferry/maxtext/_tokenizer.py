"""Gives a run the tokenizer of its model, and finds the tokenizer and chat template that it trains with."""

import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensorferry import _core
from tensorferry.maxtext._arithmetic import Flags
from tensorferry.maxtext._patch import find

CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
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
        for name, content in (own | {name: files[name] for name in files.keys() & {"config.json"}}).items():
            Path(place, name).parent.mkdir(exist_ok=True)
            Path(place, name).write_bytes(content)
    return dict(tokenizer_type="huggingface", tokenizer_path=place)


def as_trained(files: dict[str, bytes], config: Any, given: Collection[str]) -> dict[str, bytes]:
    """Returns the model's `files` with the tokenizer and the template of the run."""
    tokenizes = config.dataset_type != "synthetic" and (config.tokenize_train_data or config.use_sft)
    used = (
        _files_at(str(config.tokenizer_path), config, tokenizes)
        if tokenizes or "tokenizer_path" in given
        else {}
    )
    if used and not (len(used) == 1 and set(used.values()) <= set(files.values())):
        files = {name: content for name, content in files.items() if not _core.is_of_tokenizer(name)} | used
    if not (template := _template(config)):
        return dict(files)
    files = {name: content for name, content in files.items() if "chat_template" not in name}
    if b'"chat_template"' in files.get(CONFIG, b""):
        settings = json.loads(files[CONFIG]) | dict(chat_template=template)
        files[CONFIG] = json.dumps(settings, indent=2).encode()
    return files | {TEMPLATE: template.encode()}


def _files_at(path: str, config: Any, tokenizes: bool) -> dict[str, bytes]:
    if Path(path).is_dir():
        return _core.tokenizer_files(path)
    if not tokenizes:
        return {}
    if Path(path).is_file() or "://" in path:
        name = "tokenizer.json" if path.endswith(".json") else "tokenizer.model"
        return {name: find("etils.epath.Path")(path).read_bytes()}
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", path):
        return {}  # MaxText reports it.
    tokenizer = find("transformers.AutoTokenizer").from_pretrained(
        path, token=config.hf_access_token, trust_remote_code=config.tokenizer_trust_remote_code
    )
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return _core.tokenizer_files(folder)


def _template(config: Any) -> str:
    """Only the `grain` pipeline ignores chat_template_path."""
    if config.chat_template or config.dataset_type == "grain" or not config.chat_template_path:
        return str(config.chat_template or "")
    load = find("maxtext.input_pipeline.instruction_data_processing.load_chat_template_from_file")
    return str(load(config.chat_template_path) or "")
