"""Where MaxText's flags say that a run's first weights are, and which model they belong to."""

import importlib.util
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import tensorferry
from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._restore import logger


def hub_name(model_name: str) -> str:
    """From MaxText's table, which is read and not imported."""
    spec = importlib.util.find_spec("maxtext")
    table = Path(spec.origin).parent / "utils/globals.py" if spec and spec.origin else None
    text = table.read_text() if table and table.is_file() else ""
    if found := re.search(rf'^ +"{re.escape(model_name)}": "([\w.-]+/[\w.-]+)"', text, re.MULTILINE):
        return f"hf://{found[1]}"
    raise Error(f"no Hugging Face repository is known for model_name={model_name}\n\nfix: give its path")


def hugging_face(path: str, token: str | None) -> str:
    """As for MaxText, ORG/NAME is a repository of the Hub unless there is such a folder."""
    if token:
        os.environ["HF_TOKEN"] = token
    return f"hf://{path}" if re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not Path(path).exists() else path


def known_model(model_name: str) -> str | None:
    name = model_name.replace("-Instruct", "")
    return name if any(name in recipe["models"] for recipe in tensorferry.recipes()["recipes"]) else None


def is_safetensors(path: str) -> bool:
    """What cannot be opened is reported by the restore, if it comes to that."""
    try:
        return bool(path) and _core.Checkpoint(path, None, "").is_safetensors
    except Error:
        return False


def of(config: Any) -> dict[str, Any]:
    """The keywords of `load_state` that name what a new run starts from."""
    weights, state = str(config.load_parameters_path or ""), str(config.load_full_state_path or "")
    if config.source_checkpoint_layout == "safetensors_dynamic":
        weights = hugging_face(weights or state or hub_name(config.model_name), config.hf_access_token)
    if not weights:
        return dict(state_path=state)
    # The name settles a Llama's rotary ordering. The sizes come from the folder's config.json.
    model = known_model(config.model_name) if is_safetensors(weights) else None
    return dict(weights_path=weights, model=model)


def model_flags(args: list[str]) -> list[str]:
    """For a command line that names a Hugging Face folder and no model: the flags of the folder's model."""
    given = dict(arg.split("=", 1) for arg in args if "=" in arg)
    files = {arg.rsplit("/", 1)[-1] for arg in args if arg.endswith((".yml", ".yaml")) and "=" not in arg}
    folder = given.get("load_parameters_path", "")
    names_model = given.keys() & {"model_name", "decoder_block"} or "M_MODEL_NAME" in os.environ
    if names_model or files - {"base.yml", "sft.yml"} or not is_safetensors(folder):
        return []
    with tempfile.TemporaryDirectory() as nowhere:
        flags = tensorferry.convert(folder, nowhere, to="maxtext", dry_run=True)["maxtext_args"]
    added = [flag for flag in flags if flag.split("=")[0] not in {*given, "scan_layers"}]
    logger.warning("the model is taken from the config.json of %r: %s", folder, " ".join(added))
    return added
