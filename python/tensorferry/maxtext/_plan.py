"""Keeps what the launcher has decided for each of MaxText's configs. Distillation has two models at once."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry.maxtext._arithmetic import OWN, Flags

# Distillation first makes an outline, a config from which it reads only the overrides of the other two.
Role: TypeAlias = Literal["trained", "teacher", "outline"]

TAG = "tensorferry_plan"


@dataclass
class Plan:
    role: Role
    given: Flags  # what the user has set
    config: Any = None
    source: _core.Checkpoint | None = None  # the checkpoint that says which model this is
    is_resume: bool = False  # `source` is a step of this run
    has_model: bool = False  # `source` has a config that a recipe knows
    flags: Flags = field(default_factory=dict)
    named: Collection[str] = ()  # the given flags, with the members of a group that is set to null
    settings: dict[str, Any] = field(default_factory=dict)  # the launcher's own arguments
    record: dict[str, str] = field(default_factory=dict)
    model_config: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    for_orbax: str = ""  # why Orbax's manager has to keep the steps
    for_stock_loader: str = ""  # why MaxText has to load the first weights itself


plans: list[Plan] = []
# This run's LoRA record, which is filled in when its adapter is made.
lora_record: dict[str, Any] = {}
# The entries that describe the frozen model of this run, which are filled in when that is loaded.
frozen_record: dict[str, str] = {}


def add(plan: Plan, config: Any) -> None:
    """Tags `config` with a number, which its copies keep and which any process can unpickle."""
    plan.config = config
    private = (config.__pydantic_private__ or {}) | {TAG: len(plans)}
    object.__setattr__(config, "__pydantic_private__", private)
    plans.append(plan)


def _tagged(config: Any) -> Plan | None:
    private = getattr(getattr(config, "_pydantic_config", config), "__pydantic_private__", None) or {}
    return plans[private[TAG]] if private.get(TAG, len(plans)) < len(plans) else None


def latest() -> Plan:
    """Returns the plan of the newest config that is trained, or an empty one."""
    return next((plan for plan in reversed(plans) if plan.role == "trained"), Plan("trained", {}))


def of(config: Any) -> Plan:
    return _tagged(config) or latest()


def setting(config: Any, key: str) -> Any:
    """Returns the launcher's argument for the model of that config, or None."""
    if plan := _tagged(config):
        return plan.settings.get(key)
    first, *others = (plan.settings.get(key) for plan in plans if plan.role != "outline")
    if any(other != first for other in others):
        raise Error(
            f"the models of this process differ in {OWN}.{key}, and a layer is of none of their configs",
            fix="make each model's config with pyconfig.initialize",
        )
    return first
