"""Patches the making of MaxText's config, which is when the launcher decides everything about a run."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorferry._options import absolute
from tensorferry._patch import find, replace
from tensorferry.maxtext import _allow, _converted, _entry, _exact, _hooked, _plan, _record, _route, _sources
from tensorferry.maxtext._arithmetic import OWN, flags_for, parsed
from tensorferry.maxtext._given import given_flags
from tensorferry.maxtext._plan import Plan, Role

PYCONFIG = "maxtext.configs.pyconfig"
OUTPUT_FOLDERS = ("base_output_directory", "checkpoint_dir", "local_checkpoint_directory")

_being_made: list[Plan] = []


def install() -> None:
    find(f"{PYCONFIG}._resolve_or_infer_config")
    find(f"{PYCONFIG}._load_config")
    replace(PYCONFIG, _prepare_for_pydantic, _initialize_pydantic)


def _initialize_pydantic(argv: Any, kwargs: dict[str, Any], proceed: Callable[..., Any]) -> Any:
    _allow.words()
    file, arguments = find(PYCONFIG)._resolve_or_infer_config(argv, **kwargs)
    plan = Plan(_role_of(kwargs), given_flags(file, arguments, kwargs))
    words = [] if plan.role == "outline" else _sources.model_flags(plan.given, _resumes(plan))
    plan.given |= parsed(words)
    _being_made.append(plan)
    try:
        config = proceed(argv=[*(argv or [""]), *words])
    finally:
        _being_made.pop()
    _plan.add(plan, config)
    if plan.role != "outline":
        _hooked.follow(plan)
        _converted.serve_stock_loader(plan)
    return config


def _role_of(keywords: Mapping[str, Any]) -> Role:
    if not _entry.current.has_teacher:
        return "trained"
    if not _plan.plans:
        return "outline"
    is_student = not _plan.latest().config and keywords == _plan.plans[0].config.student_overrides
    return "trained" if is_student else "teacher"


def _resumes(plan: Plan) -> bool:
    return _entry.current.resumes and plan.role == "trained"


def _prepare_for_pydantic(raw_keys: dict[str, Any], config_class: Any, proceed: Callable[[], Any]) -> Any:
    """Runs after files, arguments and variables are merged, and before any service has started."""
    if not _being_made:
        return proceed()
    plan = _being_made[-1]
    _make_outputs_absolute(raw_keys)
    if plan.role == "outline":
        raw_keys.pop(OWN, None)
        _drop_default_models(raw_keys, plan)
        return proceed()
    _record.complete(plan, raw_keys, flags_for([]) | _route.defaults_of(config_class), _resumes(plan))
    _route.decide(plan, config_class)
    arguments = raw_keys.pop(OWN, None)
    flags = proceed()
    _exact.take(plan, arguments, plan.flags | flags)
    return flags


def _make_outputs_absolute(raw_keys: dict[str, Any]) -> None:
    """Orbax refuses a relative path, but only at the first save, when the training before it is lost."""
    for key in OUTPUT_FOLDERS:
        folder = str(raw_keys.get(key) or "none")
        if folder.lower() != "none" and not folder.startswith("/"):
            raw_keys[key] = absolute(folder)


def _drop_default_models(raw_keys: dict[str, Any], outline: Plan) -> None:
    """distillation.yml names a student and a teacher. A checkpoint's own config comes before that."""
    for key, is_student in (("student_overrides", True), ("teacher_overrides", False)):
        given = dict(outline.given.get(key) or {})
        if _sources.model_flags(outline.given | given if is_student else given, resumes=is_student):
            (raw_keys.get(key) or {}).pop("model_name", None)
