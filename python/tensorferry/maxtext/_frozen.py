"""Keeps a run's frozen model the same over a resume: the reference of DPO and RL, or distillation's teacher.

The steps hold only the trained model, so they record the frozen one's path and fingerprint.
"""

import json
from typing import Any

from tensorferry import _core
from tensorferry._errors import Error, MismatchError, logger
from tensorferry._fingerprint import Fingerprint, differing_kinds
from tensorferry._tree import flatten
from tensorferry.maxtext import _allow, _entry, _plan
from tensorferry.maxtext._arithmetic import differences
from tensorferry.maxtext._plan import Plan

PATH = "run.reference"
SUMS = "run.reference_sums"
TEACHER_FLAGS = "run.teacher_flags"


def _has_reference(plan: Plan) -> bool:
    is_orpo = (plan.flags.get("dpo") or {}).get("algo") == "orpo"
    return _entry.current.has_reference and plan.role == "trained" and not is_orpo


def carry_over(plan: Plan) -> None:
    """A resume may load no frozen model, as offline distillation does, and its steps must still record it."""
    if plan.is_resume and plan.source:
        stored = plan.source.provenance
        plan.record |= {key: stored[key] for key in (PATH, SUMS, TEACHER_FLAGS) if key in stored}


def require_named(plan: Plan) -> None:
    """Without load_parameters_path, MaxText would give the reference model random weights."""
    if not _has_reference(plan):
        return
    if path := plan.flags.get("load_parameters_path"):
        plan.record[PATH] = str(path)
    elif plan.is_resume and plan.source and (earlier := plan.source.provenance.get(PATH)):
        raise Error(
            f"this run trains against the reference model in {earlier!r}, which its steps do not hold",
            "without load_parameters_path the reference would have random weights.",
            "give load_parameters_path, as at the run's start",
        )


def require_unchanged(plan: Plan, model: Any) -> None:
    """Records `model` if it is the run's frozen one, and raises if the resumed step had another."""
    from flax import nnx

    is_teacher = plan.role == "teacher"
    if _plan.frozen_record or not (is_teacher or _has_reference(plan)):
        return
    weights = flatten(nnx.state(getattr(model, "base", model), nnx.Param))[0]
    fingerprint = Fingerprint(weights)
    for leaf in weights:
        fingerprint.add(leaf.path, leaf.value)
    record = {SUMS: json.dumps(fingerprint.as_fields())}
    # RL may convert its reference from the Hub, and then has no path.
    if path := plan.flags.get("load_parameters_path"):
        record[PATH] = str(path)
    if is_teacher:
        record[TEACHER_FLAGS] = plan.record["run.flags"]
    trained = _plan.latest() if is_teacher else plan
    if trained.is_resume and trained.source:
        _require_same("teacher" if is_teacher else "reference model", trained.source, record)
    _plan.frozen_record.update(record)


def _require_same(role: str, step: _core.Checkpoint, record: dict[str, str]) -> None:
    stored = step.provenance
    changed = differing_kinds(json.loads(stored.get(SUMS, "{}")), json.loads(record[SUMS]))
    if not changed and TEACHER_FLAGS in stored.keys() & record.keys():
        flags = differences(json.loads(stored[TEACHER_FLAGS]), json.loads(record[TEACHER_FLAGS]))
        changed = ", ".join(sorted(flags))
    if not changed:
        return
    problem = f"the {role} is not the one that {step.path!r} was trained against: they differ in {changed}"
    if "base" not in _allow.words():
        earlier = f", which was in {stored[PATH]!r}" if PATH in stored else ""
        raise MismatchError(
            problem,
            fix=f"load the earlier {role}{earlier}; or, if that is meant, run with {_allow.VARIABLE}=base",
        )
    logger.warning("as allowed, %s", problem)
