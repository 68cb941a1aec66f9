"""Reads from MaxText's flags where a run's first weights are, and which model they belong to."""

import contextlib
import importlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorferry
from tensorferry import _core
from tensorferry._errors import Error, logger
from tensorferry._options import absolute, model_options
from tensorferry._pinned import is_on_hub
from tensorferry.maxtext import _entry, _plan
from tensorferry.maxtext._arithmetic import STRUCTURE, turns_pairs

SOURCE_FLAGS = (
    "load_parameters_path",
    "load_full_state_path",
    "source_checkpoint_layout",
    "hf_access_token",
    "model_name",
    "rope_type",
)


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


def opened(path: str) -> _core.Checkpoint | None:
    """Returns None for a non-checkpoint, which a later restore reports. A failure to read raises."""
    return _core.open_if_checkpoint(path) if path else None


def weights_path(flags: Mapping[str, Any]) -> str:
    weights, state = (str(flags.get(key) or "") for key in ("load_parameters_path", "load_full_state_path"))
    use_token(flags.get("hf_access_token"))
    if flags.get("source_checkpoint_layout") == "safetensors_dynamic":
        return hugging_face(weights or state or hub_name(flags.get("model_name", "default")))
    return weights


def run_folder(flags: Mapping[str, Any]) -> str:
    base = absolute(str(flags.get("base_output_directory") or "maxtext_output")).rstrip("/")
    return f"{base}/{flags.get('run_name') or os.environ.get('JOBSET_NAME') or ''}".rstrip("/")


def _newest_step(flags: Mapping[str, Any]) -> _core.Checkpoint | None:
    """Returns the newest readable step, of those that record their model."""
    run = str(flags.get("checkpoint_dir") or "none")
    if run.lower() == "none":
        is_named = flags.get("run_name") or os.environ.get("JOBSET_NAME")
        run = f"{run_folder(flags)}/checkpoints" if is_named else ""
    if not run or str(flags.get("enable_checkpointing")).lower() == "false":
        return None
    run = f"{run.rstrip('/')}/{_entry.current.subfolder}".rstrip("/")
    for folder in _core.step_folders(run):
        try:
            step = _core.Checkpoint(f"{run}/{folder}", None, "")
            if "run.flags" not in step.provenance:
                continue  # Stock MaxText saved it.
            _core.model_files(step)  # This verifies them.
        except Error as error:
            if error.kind in ("io", "cancelled"):
                raise
        else:
            return step
    return None


def first_checkpoint(flags: Mapping[str, Any], resumes: bool) -> tuple[_core.Checkpoint | None, bool]:
    """Returns the checkpoint that says which model the run starts from, and whether it is the run's own."""
    use_token(flags.get("hf_access_token"))
    if resumes and (step := _newest_step(flags)):
        return step, True
    adapter = opened(str((flags.get("lora") or {}).get("lora_restore_path") or ""))
    if adapter and "run.flags" in adapter.provenance:
        return adapter, False
    return opened(weights_path(flags) or str(flags.get("load_full_state_path") or "")), False


def ordering_name(flags: Mapping[str, Any]) -> str:
    """Returns a model name that stands for the rotary ordering of these flags."""
    name = known_model(str(flags["model_name"])) or ""
    if turns_pairs(flags):
        return name if name.startswith("llama3.1") else "llama3.1-8b"
    return name if name.startswith(("llama2", "llama3")) else "llama2-7b"


def name_for(checkpoint: _core.Checkpoint, flags: Mapping[str, Any]) -> str | None:
    """Returns the `model` to load `checkpoint` as. Its sizes come from its own config.json."""
    model = _core.Model.of(checkpoint, model_options(None, None, None))
    if model and model.hidden_choices():
        return ordering_name(flags)
    return known_model(flags["model_name"]) if checkpoint.is_safetensors else None


def _own_model(checkpoint: _core.Checkpoint, flags: Mapping[str, Any]) -> _core.Model | None:
    try:
        return _core.Model.of(checkpoint, model_options(None, None, None))
    except Error as error:
        # MaxText's own loader of safetensors has families that no recipe has.
        if error.kind == "invalid" and flags.get("source_checkpoint_layout") == "safetensors_dynamic":
            return None
        raise


def model_in(checkpoint: _core.Checkpoint, flags: Mapping[str, Any]) -> _core.Model | None:
    """Returns None unless the checkpoint has a config."""
    model = _own_model(checkpoint, flags)
    if not model or not model.hidden_choices():
        return model
    return _core.Model.of(checkpoint, model_options(None, ordering_name(flags), None))


def at_planned_commit(path: str, plan: _plan.Plan) -> str:
    """The flags describe one commit of a model on the Hub, so the weights must not come from a later one."""
    source, folder = plan.source, path.rstrip("/")
    if source and is_on_hub(path) and f"{source.path}/".startswith(f"{folder}/"):
        return source.pinned_path.removesuffix(source.path.removeprefix(folder))
    return path


def of(config: Any) -> dict[str, Any]:
    """Returns the keywords of `load_state` that name what a new run starts from."""
    flags = {key: getattr(config, key) for key in SOURCE_FLAGS}
    weights = at_planned_commit(weights_path(flags), _plan.of(config))
    state = at_planned_commit(str(config.load_full_state_path or ""), _plan.of(config))
    checkpoint = opened(weights or state)
    model = name_for(checkpoint, flags) if checkpoint and (weights or not checkpoint.is_safetensors) else None
    return dict(weights_path=weights, model=model) if weights else dict(state_path=state, model=model)


def model_flags(given: Mapping[str, Any], resumes: bool) -> list[str]:
    """Returns the model's flags, if the user names no model, but a checkpoint with a config."""
    if given.keys() & {"model_name", "decoder_block"}:
        return []
    checkpoint = first_checkpoint(given, resumes)[0]
    model = checkpoint and _own_model(checkpoint, given)
    if not checkpoint or not model:
        return []
    if "" in model.hidden_choices().values():
        raise Error(
            f"nothing records the rotary ordering of {checkpoint.path!r}, and the wrong one ruins it",
            fix="give the model_name of the run that saved it",
        )
    # _record.py supplies the other flags, once it knows which of them the user has given.
    words = [word for word in model.arguments() if word.split("=")[0] in STRUCTURE - given.keys()]
    logger.info("the model is taken from the config.json of %r: %s", checkpoint.path, " ".join(words))
    return [*words, *["override_model_config=true"] * ("override_model_config" not in given)]
