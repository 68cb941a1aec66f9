"""Works out which model a run computes, and records that in each of its steps.

The flags that the user gave decide. The others follow the loaded model: that of the run's newest step,
or else that of its first weights. The config is then edited to say what the flags say.
"""

import json
from collections.abc import Collection
from typing import Any

import tensorferry
from tensorferry import _core
from tensorferry._errors import Error, MismatchError, logger
from tensorferry._options import absolute, model_options
from tensorferry.maxtext import _allow, _config, _sources, _tokenizer
from tensorferry.maxtext._arithmetic import (
    OWN,
    STRUCTURE,
    Flags,
    deciding,
    differences,
    dotted,
    flags_for,
    is_listed,
    parsed,
    text_of,
    turns_pairs,
)
from tensorferry.maxtext._plan import Plan, frozen_record

# A step inherits the entries of its first weights' record that start with one of these.
INHERITED = ("had_copies", "run.changed", "choice.", "original")


def complete(plan: Plan, raw_keys: dict[str, Any], defaults: Flags, resumes: bool) -> None:
    """Corrects those of MaxText's `raw_keys` that contradict the loaded model, and were not given."""
    flags, given = defaults | dotted(raw_keys), set(plan.given)
    _require_rotary_effect(flags, given)
    source, plan.is_resume = _sources.first_checkpoint(flags, resumes)
    loaded = source and _sources.model_in(source, flags)
    inherited = source.provenance if source else {}
    record = {key: value for key, value in inherited.items() if key.startswith(INHERITED)}
    if source and loaded and source.is_safetensors:
        record |= _core.original_record(source, loaded)
    # Only an adapter leaves the weights of the original as they are.
    if source and (flags.get("lora") or {}).get("enable_lora"):
        record["origin"] = absolute(source.path) if source.is_safetensors else inherited.get("origin", "")

    # A run goes on with what it was given before, also where no config can say that.
    earlier = parsed(flag for flag in json.loads(inherited.get("run.inexact", "[]")) if " " not in flag)
    changes = {key: value for key, value in earlier.items() if key not in given and key not in STRUCTURE}
    model = loaded or _preset(flags)
    # Unless the user says otherwise, a checkpoint of MaxText's has a tower if its record says so.
    if model and ("use_multimodal" in given or not source or not loaded or source.is_safetensors):
        model = model.with_tower(bool(flags.get("use_multimodal")))
    # A group that the user has set to null stands for all its members.
    members = parsed(model.arguments()) if model else {}
    given = {*given, *(key for key in members if key.rpartition(".")[0] in given)}
    inexact: list[str] = []
    if model:
        model = _config.following(model, flags | changes, {*given, *STRUCTURE, *earlier} if loaded else None)
        model = _config.long_enough(model, flags)
        inexact = _require_exact(model) if loaded else []
        meant = flags_for(model.arguments())
        # One flag can give others an effect, as `rope_type` does.
        while loaded and (
            keys := set(differences(meant, flags | changes)) - {*given, *STRUCTURE, *earlier, *changes}
        ):
            changes |= {key: meant.get(key) for key in keys}
        others = parsed(model.arguments()).items() if loaded else ()
        changes |= {
            key: value
            for key, value in others
            if not (is_listed(key) or key in given or flags.get(key) == value)
        }
        now = flags | changes
        inexact += [f"{key}={text_of(now.get(key))}" for key in differences(meant, now)]
        record |= {f"choice.{name}": form for name, form in model.hidden_choices().items() if form}
        record |= dict(family=model.family, recipe=model.user_recipe)
        record["multimodal"] = "true" if now.get("use_multimodal") else ""
        if loaded and differences(flags_for(loaded.arguments()), meant):
            record["run.changed"] = "true"
    if changes and source:
        words = " ".join(f"{key}={text_of(value)}" for key, value in sorted(changes.items()))
        logger.info("these flags are taken from the model in %r: %s", source.path, words)

    files = _core.model_files(source) if source else {}
    if source:
        changes |= _tokenizer.flags_for(files, source, flags, given)
    if loaded and flags.get("source_checkpoint_layout") == "safetensors_dynamic":
        # That loader has a fixed table of sizes. Ours is behind load_parameters_path.
        changes |= dict(source_checkpoint_layout="orbax", load_full_state_path="")
        changes["load_parameters_path"] = _sources.weights_path(flags)
    # The run may have taken its layout from the first weights, and Orbax restores no other.
    if source and plan.is_resume and "scan_layers" not in given and (layout := _layout_of(source)):
        changes["scan_layers"] = plan.given["scan_layers"] = layout == "scanned"
    for key, value in changes.items():
        _assign(raw_keys, key, value)
    flags = defaults | dotted(raw_keys)
    record["run.flags"] = json.dumps({key: flags[key] for key in sorted(deciding(flags)) if key in flags})
    record["run.inexact"] = json.dumps(inexact) if inexact else ""
    plan.source, plan.has_model, plan.flags, plan.named, plan.files = (
        source,
        bool(loaded),
        flags,
        given,
        files,
    )
    plan.record = {key: value for key, value in record.items() if value}
    plan.model_config = model.config if model else None


def _layout_of(step: _core.Checkpoint) -> str | None:
    is_scanned = json.loads(step.metadata).get("scan_layers")
    if isinstance(is_scanned, bool):
        return "scanned" if is_scanned else "unscanned"
    layout: str | None = tensorferry.inspect(step.path)["layout"]
    return layout


def _assign(raw_keys: dict[str, Any], key: str, value: Any) -> None:
    *groups, name = key.split(".")
    for group in groups:
        raw_keys[group] = raw_keys.get(group) or {}
        raw_keys = raw_keys[group]
    raw_keys[name] = value


def _require_rotary_effect(flags: Flags, given: Collection[str]) -> None:
    plain = dict(rope_type=("default", "llama3.1"), rope_linear_scaling_factor=(1,))
    for key in plain.keys() & given if turns_pairs(flags) else ():
        if flags[key] not in plain[key]:
            raise Error(
                f"MaxText would ignore {key}={flags[key]}: it lacks that for Llama 3.1's rotary ordering",
                fix=f"use the launcher's arguments, such as {OWN}.rope.rope_type=yarn {OWN}.rope.factor=4",
            )


def _require_exact(model: _core.Model) -> list[str]:
    if (reasons := model.inexact()) and "inexact" not in _allow.words():
        raise Error(
            f"MaxText would compute another model: {'; '.join(reasons)}",
            fix=f"to run it all the same, set {_allow.VARIABLE}=inexact",
        )
    return [f"an approximation ({reason})" for reason in reasons]


def _kind(flags: Flags) -> tuple[str, bool, bool]:
    """Families that share a decoder_block differ in having experts, or an indexer."""
    return flags["decoder_block"], flags["num_experts"] > 1, flags["use_indexer"]


def _preset(flags: Flags) -> _core.Model | None:
    """Returns the nearest built-in model, for a run whose first weights bring no config."""
    names = [_sources.known_model(str(flags["model_name"]))]
    for recipe in tensorferry.recipes()["recipes"] if names == [None] else ():
        if recipe["models"] and _kind(flags_for([f"model_name={recipe['models'][0]}"])) == _kind(flags):
            names.append(recipe["models"][0])
    name = next(filter(None, names), None)
    model = _core.Model.named(model_options(None, name, None)) if name else None
    if not model or not model.hidden_choices():
        return model
    ordered = _core.Model.named(model_options(None, _sources.ordering_name(flags), None))
    return ordered and ordered.with_config(model.config)


def model_of(plan: Plan) -> tuple[dict[str, bytes], dict[str, str]]:
    """Returns the files and the record that each step carries."""
    files = _tokenizer.as_trained(plan.files, plan.config, plan.named)
    record = plan.record | frozen_record
    if any(map(_core.is_of_tokenizer, files)):
        record["trained_tokenizer"] = "true"
    if plan.model_config:
        files["config.json"] = plan.model_config.encode()
    return files, record


def require_same_model(plan: Plan, step: _core.Checkpoint, with_structure: bool) -> None:
    stored = json.loads(step.provenance["run.flags"])
    keys = set(differences(stored, plan.flags)) - (set() if with_structure else STRUCTURE - {"model_name"})
    lines = "".join(
        f"\n  {key} was {text_of(stored.get(key))}, and is {text_of(plan.flags.get(key))}"
        for key in sorted(keys | ({"model_name"} if "rope_type" in keys else set()))
        if stored.get(key) != plan.flags.get(key)
    )
    if keys and "model" not in _allow.words():
        raise MismatchError(
            f"these flags compute another model than the one in {step.path!r}:\n{lines}",
            fix=f"start it as it was trained, or, if that is meant, run with {_allow.VARIABLE}=model",
        )
