"""Reads from MaxText's flags where a run's first weights are, and which model they belong to."""

import contextlib
import importlib
import json
import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tensorferry
from tensorferry import _core
from tensorferry._errors import Error, logger


def hub_name(model_name: str) -> str:
    with contextlib.suppress(ImportError, KeyError):
        return f"hf://{importlib.import_module('maxtext.utils.globals').HF_IDS[model_name]}"
    raise Error(f"no Hugging Face repository is known for model_name={model_name}", fix="give its path")


def use_token(token: str | None) -> None:
    if token and token.lower() not in ("none", "null"):
        os.environ["HF_TOKEN"] = token


def hugging_face(path: str) -> str:
    """Treats ORG/NAME as a Hub repository, as MaxText does, unless there is such a folder."""
    return f"hf://{path}" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not Path(path).exists() else path


def known_model(model_name: str) -> str | None:
    name = model_name.replace("-Instruct", "")
    return name if any(name in recipe["models"] for recipe in tensorferry.recipes()["recipes"]) else None


def is_safetensors(path: str) -> bool:
    """Returns False for a non-checkpoint, which a later restore reports. A failure to read raises."""
    checkpoint = _core.open_if_checkpoint(path) if path else None
    return checkpoint is not None and checkpoint.is_safetensors


def of(config: Any) -> dict[str, Any]:
    """Returns the keywords of `load_state` that name what a new run starts from."""
    weights, state = str(config.load_parameters_path or ""), str(config.load_full_state_path or "")
    use_token(config.hf_access_token)
    if config.source_checkpoint_layout == "safetensors_dynamic":
        weights = hugging_face(weights or state or hub_name(config.model_name))
    if not weights:
        return dict(state_path=state)
    # The name settles a Llama's rotary ordering. The sizes come from the folder's config.json.
    model = known_model(config.model_name) if is_safetensors(weights) else None
    return dict(weights_path=weights, model=model)


def _flags_of(folder: str) -> dict[str, str]:
    """Returns the flags that run a Hugging Face model, except those that name a path."""
    with tempfile.TemporaryDirectory() as nowhere:
        words = tensorferry.convert(folder, nowhere, to="maxtext", dry_run=True)["maxtext_args"]
    flags = dict(word.split("=", 1) for word in words)
    return {key: flags[key] for key in flags if key != "scan_layers" and not key.endswith("_path")}


def model_flags(args: list[str]) -> list[str]:
    """Returns the model's flags, for a command line that names a Hugging Face folder but no model."""
    given = {name[2:].lower(): value for name, value in os.environ.items() if name.startswith("M_")}
    given |= dict(arg.split("=", 1) for arg in args if "=" in arg)
    files = {arg.rsplit("/", 1)[-1] for arg in args if arg.endswith((".yml", ".yaml")) and "=" not in arg}
    if given.keys() & {"model_name", "decoder_block"} or files - {"base.yml", "sft.yml"}:
        return []
    use_token(given.get("hf_access_token"))
    folder = given.get("load_parameters_path", "")
    if not is_safetensors(folder):
        return []
    flags = _flags_of(folder)
    if kind := flags.pop("tokenizer_type", None):
        # transformers opens a folder or a repository's name, and no URL.
        place = re.sub(r"^hf://([\w.-]+/[\w.-]+)$", r"\1", folder)
        if "://" not in place and "tokenizer_path" not in given and given.get("tokenizer_type", kind) == kind:
            flags |= dict(tokenizer_type=kind, tokenizer_path=place)
    added = [f"{key}={value}" for key, value in flags.items() if key not in given]
    logger.warning("the model is taken from the config.json of %r: %s", folder, " ".join(added))
    return added


def warn_of_other_settings(config: Any) -> None:
    """Weights of the right shapes load, even if they were trained with another rotary base or window."""
    try:
        folder = of(config).get("weights_path", "")
        flags = _flags_of(folder) if is_safetensors(folder) else {}
    except Error as error:
        if error.kind in ("io", "cancelled"):
            raise
        return  # The restore says what is wrong, if it comes to that.
    for key, text in flags.items():
        value: Any = getattr(config, key, None)
        with contextlib.suppress(ValueError):
            is_setting = isinstance(value, int | float) and key != "override_model_config"
            if is_setting and not math.isclose(value, float(json.loads(text)), rel_tol=1e-6):
                logger.warning(
                    "the run has %s=%s, but the config.json of %r means %s", key, value, folder, text
                )
