"""Takes the arguments `tensorferry.*` out of MaxText's, and patches in the arithmetic that they ask for.

Stock MaxText rejects them, so a command line that has one computes its model or stops. docs/models.md
explains each, and the recipes print them.
"""

import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorferry._errors import Error
from tensorferry._patch import UnfitError, all_or_nothing
from tensorferry.maxtext import _entry, _fit, _plan
from tensorferry.maxtext._arithmetic import OWN, dotted


class Kind(NamedTuple):
    wording: str
    fits: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_pattern(value: Any) -> bool:
    return value == "all" or (isinstance(value, list) and all(item in (0, 1) for item in value))


ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "dynamic")
FLAG = Kind("true or false", lambda value: isinstance(value, bool))
FALSE = Kind("false, or be left out", lambda value: value is False)
NUMBER = Kind("a number", _is_number)
POSITIVE = Kind("a number above 0", lambda value: _is_number(value) and value > 0)
COUNT = Kind("a whole number above 0", lambda value: type(value) is int and value > 0)
ROPE_FIELDS = dict(
    rope_type=Kind(f"one of {', '.join(ROPE_TYPES)}", lambda value: value in ROPE_TYPES),
    rope_theta=POSITIVE,
    factor=POSITIVE,
    original_max_position_embeddings=POSITIVE,
    low_freq_factor=POSITIVE,
    high_freq_factor=POSITIVE,
    beta_fast=POSITIVE,
    beta_slow=POSITIVE,
    attention_factor=POSITIVE,
    mscale=NUMBER,
    mscale_all_dim=NUMBER,
    truncate=FLAG,
    partial_rotary_factor=Kind("a fraction of 1", lambda value: _is_number(value) and 0 < value <= 1),
)


class Setting(NamedTuple):
    """One argument, or a group of them."""

    kind: Kind | Mapping[str, Kind]
    blocks: tuple[str, ...]  # the values of decoder_block whose layers the patch reaches
    bypassed_by: tuple[str, ...] = ()  # the flags under which MaxText takes a path that the patch is not on
    required: tuple[str, ...] = ()  # the members that a group cannot do without


UNIFORM = ("llama2", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
WINDOWED = (*UNIFORM, "gemma2", "gemma3", "gpt_oss", "olmo3")
GEMMA4 = ("gemma4", "gemma4_small")
GEMMA = ("gemma2", "gemma3", *GEMMA4)
LATENT = ("deepseek", "glm5")
DECODERS = (*WINDOWED, *GEMMA4, *LATENT, "llama4", "qwen3_5", "qwen3_next")
OTHER_MODEL_CODE = ("use_m3_model", "use_batch_split_schedule")
FUSED_QKV = ("use_fused_qkv_kernel",)
FUSED_EXPERTS = ("te_moe_block", "moe_use_fused_gmm3d")
SETTINGS = dict(
    rope=Setting(ROPE_FIELDS, DECODERS, FUSED_QKV, ("rope_type",)),
    local_rope=Setting(ROPE_FIELDS, (*WINDOWED, *GEMMA4), FUSED_QKV, ("rope_type",)),
    sliding_layers=Setting(
        Kind("all, or a list of 0 and 1", _is_pattern), WINDOWED, ("use_ragged_attention",)
    ),
    query_scale=Setting(POSITIVE, DECODERS),
    query_growth=Setting(dict(beta=NUMBER, length=COUNT), UNIFORM, required=("beta", "length")),
    attn_scale=Setting(NUMBER, ("llama4",)),
    floor_scale=Setting(POSITIVE, ("llama4",)),
    norm_epsilon=Setting(POSITIVE, GEMMA),
    latent_epsilon=Setting(POSITIVE, LATENT),
    logit_cap=Setting(POSITIVE, DECODERS, ("logits_via_embedding",)),
    expert_groups=Setting(dict(count=COUNT, kept=COUNT), ("deepseek",), FUSED_EXPERTS, ("count", "kept")),
    norm_topk_prob=Setting(FALSE, (*LATENT, "mixtral", "qwen3_moe", "qwen3_next"), FUSED_EXPERTS),
    swiglu_alpha=Setting(POSITIVE, ("gpt_oss",), FUSED_EXPERTS),
)
KINDS = {
    f"{OWN}.{name}{member}": kind
    for name, setting in SETTINGS.items()
    for member, kind in (
        [("", setting.kind)]
        if isinstance(setting.kind, Kind)
        else [(f".{member}", kind) for member, kind in setting.kind.items()]
    )
}

# A patch serves all models of the process, and asks `_plan.setting` about each.
_patched: set[str] = set()


def take(plan: _plan.Plan, arguments: Any, flags: Mapping[str, Any]) -> None:
    """Makes the model of `plan` follow the `arguments`, which are nested as MaxText's parser leaves them."""
    named = dotted({OWN: arguments})
    plan.settings = _settings({name: value for name, value in named.items() if value is not None})
    for key in plan.settings:
        _require_effect(key, flags)
    # A config that loads nothing, such as a sampler's, may be for the weights of an earlier one.
    earlier = _plan.latest()
    if (
        earlier.config
        and earlier.settings != plan.settings
        and not (plan.source or _entry.current.has_teacher)
    ):
        raise Error(
            f"this process already has a config with other arguments {OWN}.*, and this one loads no model",
            fix="give both the same arguments, or run each model in a process of its own",
        )
    for key in plan.settings:
        try:
            with all_or_nothing():
                _patch_model(key)
        except (UnfitError, ImportError) as error:
            raise Error(
                f"this model needs {OWN}.{key}, which this MaxText does not fit: {error}", fix=_fit.ADVICE
            ) from error


def _settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the arguments, and returns them by their keys in SETTINGS. A group is a dict."""
    settings: dict[str, Any] = {}
    for name, value in arguments.items():
        if name not in KINDS:
            near = difflib.get_close_matches(name, KINDS, n=1, cutoff=0.8)
            fix = (
                f"did you mean {near[0]}?" if near else "use the arguments that `tensorferry convert` prints"
            )
            raise Error(f"the launcher has no argument {name}", fix=fix)
        if not KINDS[name].fits(value):
            raise Error(f"{name} is {value!r}, and must be {KINDS[name].wording}")
        key, _, member = name.removeprefix(f"{OWN}.").partition(".")
        settings[key] = {**settings.get(key, {}), member: value} if member else value
    for key, value in settings.items():
        if lacking := [member for member in SETTINGS[key].required if member not in value]:
            raise Error(f"the arguments {OWN}.{key}.* lack {OWN}.{key}.{lacking[0]}")
    return settings


def _require_effect(key: str, flags: Mapping[str, Any]) -> None:
    culprits = [flag for flag in (*OTHER_MODEL_CODE, *SETTINGS[key].bypassed_by) if flags.get(flag)]
    if flags["decoder_block"] not in SETTINGS[key].blocks:
        culprits.append("decoder_block")
    if flags["attention"].startswith("vllm"):
        culprits.append("attention")
    if culprits:
        named = " and ".join(f"{flag}={flags[flag]}" for flag in culprits)
        raise Error(
            f"with {named}, MaxText would ignore {OWN}.{key} and compute another model",
            fix=f"run without {named}",
        )


def _patch_model(key: str) -> None:
    shared = dict(local_rope="rope", query_growth="query_scale").get(key, key)
    if shared in _patched:
        return
    if shared == "rope":
        from tensorferry.maxtext import _exact_rotary

        _exact_rotary.install()
    elif shared == "sliding_layers":
        from tensorferry.maxtext import _exact_windows

        _exact_windows.install()
    else:
        from tensorferry.maxtext import _exact_layers

        _exact_layers.install(shared)
    _patched.add(shared)
