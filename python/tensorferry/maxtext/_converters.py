"""Runs `convert` on the command lines of MaxText's two converters, without importing MaxText."""

import argparse
import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

import tensorferry
from tensorferry._errors import Error
from tensorferry._pinned import is_on_hub
from tensorferry.maxtext import _allow, _sources

TO_MAXTEXT = "maxtext.checkpoint_conversion.to_maxtext"
CONVERTERS = (TO_MAXTEXT, "maxtext.checkpoint_conversion.to_huggingface")

VALUE_FLAGS = ("hf_model_path", "save_dtype", "revision")
# These tune MaxText's process, or say what a checkpoint shows by itself.
IDLE_FLAGS = ("lazy_load_tensors", "eager_load_method", "simulated_cpu_devices_count")
IDLE_KEYS = {*IDLE_FLAGS, "hardware", "skip_jax_distributed_system", "log_config", "scan_layers", "run_name"}
SWITCHES = ("--override_model_architecture", "--nooverride_model_architecture", "--overwrite")
# The advice of `convert` names its own flags.
GLOSSARY = (
    "Here --config is --hf_model_path, --model is model_name, --lora-alpha is lora.lora_alpha, and "
    f"--quantize is lora.lora_weight_qtype. The words of --allow go into the variable {_allow.VARIABLE}."
)
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(message)


class _Settings:
    """Removes each setting as it is used, so that the unused ones can be reported."""

    def __init__(self, args: list[str]) -> None:
        parser = _Parser(add_help=False, allow_abbrev=False)
        for flag in (*VALUE_FLAGS, *IDLE_FLAGS):
            parser.add_argument(f"--{flag}")
        for switch in SWITCHES:
            parser.add_argument(switch)
        flags, words = parser.parse_known_args([f"{arg}=true" if arg in SWITCHES else arg for arg in args])
        has_file = bool(words) and words[0].endswith((".yml", ".yaml")) and "=" not in words[0]
        self.values = _read_config(Path(words.pop(0))) if has_file else {}
        for word in words:
            if word.startswith("-") or "=" not in word:
                raise Error(f"{word!r} is not key=value, nor a flag of MaxText's converters")
            key, value = word.split("=", 1)
            self.values[key] = value.strip("'\"")
        self.values |= {flag: value for flag, value in vars(flags).items() if value is not None}

    def text(self, key: str) -> str:
        value = os.environ.get(f"M_{key.upper()}", self.values.pop(key, ""))
        return "" if value.lower() in ("none", "null") else value

    def boolean(self, key: str, default: bool) -> bool:
        value = self.text(key) or str(default)
        if value.lower() not in BOOLEANS:
            raise Error(f"{key} is true or false, not {value!r}")
        return BOOLEANS[value.lower()]

    def number(self, key: str) -> float | None:
        value = self.text(key)
        try:
            return float(value) if value else None
        except ValueError:
            raise Error(f"{key} is a number, not {value!r}") from None


def _read_config(file: Path) -> dict[str, str]:
    """Returns what a config file and its parents change in MaxText's base.yml."""
    if file.name == "base.yml":
        return {}
    try:
        import yaml  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise Error(f"reading {str(file)!r} needs PyYAML", fix="pip install pyyaml") from error
    try:
        keys = dict(yaml.safe_load(file.read_text()) or {})
        parent = keys.pop("base_config", None)
        keys |= {f"lora.{key}": value for key, value in dict(keys.pop("lora", None) or {}).items()}
        inherited = _read_config(file.parent / parent) if parent else {}
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise Error(f"cannot read the config {str(file)!r}: {error}") from error
    return inherited | {key: str(value) for key, value in keys.items()}


def run(module: str, args: list[str]) -> bool:
    """Returns False, and writes nothing, for a model that only MaxText's own converter knows."""
    settings = _Settings(args)
    _sources.use_token(settings.text("hf_access_token"))
    name, original = settings.text("model_name"), _sources.hugging_face(settings.text("hf_model_path"))
    options: dict[str, Any] = dict(
        dst=settings.text("base_output_directory") or f"tmp/{settings.text('run_name')}",
        model=_sources.known_model(name),
        multimodal=settings.boolean("use_multimodal", False),
        overwrite=settings.boolean("overwrite", False),
        allow=sorted(_allow.words() - {"model"}),
    )
    convert = _to_maxtext if module == TO_MAXTEXT else _to_hugging_face
    options |= convert(settings, name, original, options)
    if name and not options["model"] and _is_only_maxtexts(name, options.get("config") or options["src"]):
        print(f"note: no recipe knows {name}, so MaxText's own converter runs", file=sys.stderr)
        return False
    if unused := sorted(settings.values.keys() - IDLE_KEYS):
        print(f"note: without effect here: {', '.join(unused)}", file=sys.stderr)
    try:
        report = tensorferry.convert(**options)
    except Error as error:
        raise Error(error.problem, error.cause, error.fix and f"{error.fix}\n{GLOSSARY}") from error
    except ValueError as error:
        raise Error(str(error), fix=GLOSSARY) from error
    for kind in ("note", "warning"):
        for line in report[f"{kind}s"]:
            print(f"{kind}: {line}", file=sys.stderr)
    if report["notes"] or report["warnings"]:
        print(f"note: {GLOSSARY}", file=sys.stderr)
    for tensor in report["left_out"]:
        print(f"note: left out {tensor['name']}: {tensor['reason']}", file=sys.stderr)
    if rounded := sum(tensor["values"] for tensor in report["rounded"]):
        print(f"note: {rounded} values of {len(report['rounded'])} tensors were rounded", file=sys.stderr)
    print(
        f"wrote {report['tensors']} tensors to {report['destination']}", *report["maxtext_args"], sep="\n  "
    )
    return True


def _is_only_maxtexts(name: str, source: str) -> bool:
    with contextlib.suppress(Error):
        if tensorferry.inspect(source)["family"]:
            return False
    with contextlib.suppress(ImportError):
        return (
            name in importlib.import_module("maxtext.checkpoint_conversion.utils.param_mapping").PARAM_MAPPING
        )
    return False


def _to_maxtext(settings: _Settings, name: str, original: str, common: dict[str, Any]) -> dict[str, Any]:
    adapter = _sources.hugging_face(settings.text("hf_lora_adapter_path"))
    revision = settings.text("revision")
    options = dict(
        to="maxtext",
        layout="scanned" if settings.boolean("scan_layers", True) else "unscanned",
        dtype=settings.text("save_dtype") or None,
        zarr=3 if settings.boolean("checkpoint_storage_use_zarr3", True) else 2,
        no_ocdbt=not settings.boolean("checkpoint_storage_use_ocdbt", True),
    )
    # As in MaxText, load_parameters_path only asks for a merge: the base is the Hugging Face model.
    if adapter and not settings.text("load_parameters_path"):
        folder = "/".join([common["dst"].rstrip("/"), name, adapter.rstrip("/").rsplit("/", 1)[-1]])
        return options | dict(src=_at(adapter, revision), dst=folder, config=original or None)
    return options | dict(src=_at(original or _sources.hub_name(name), revision), adapter=adapter or None)


def _at(source: str, revision: str) -> str:
    return f"{source}@{quote(revision, safe='')}" if revision and is_on_hub(source) else source


def _to_hugging_face(settings: _Settings, name: str, original: str, common: dict[str, Any]) -> dict[str, Any]:
    weights = settings.text("load_parameters_path") or settings.text("load_full_state_path")
    adapter, alpha = settings.text("lora.lora_restore_path"), settings.number("lora.lora_alpha")
    if not weights and not adapter:
        raise Error("give load_parameters_path, lora.lora_restore_path or both")
    quantize = settings.text("lora.lora_weight_qtype")
    tile = settings.text("lora.lora_tile_size")
    options = dict(
        config=original or _published(name, weights or adapter),
        dtype=settings.text("weight_dtype") or None,
        lora_alpha=alpha if adapter else None,
    )
    if not weights:
        return options | dict(src=adapter, to="peft")
    if adapter:
        options |= dict(adapter=adapter, quantize=(f"{quantize}:{tile}" if tile else quantize) or None)
    return options | dict(src=weights, to="hf")


def _published(name: str, checkpoint: str) -> str | None:
    """Returns the repository of MaxText's tokenizer, for a checkpoint that carries no model files."""
    if tensorferry.inspect(checkpoint)["family"]:
        return None
    try:
        repository = _sources.hub_name(name)
        tensorferry.inspect(repository)
    except Error as error:
        cause = error.problem.splitlines()[0]
        print(f"warning: the output gets no tokenizer without --hf_model_path: {cause}", file=sys.stderr)
        return None
    return repository
