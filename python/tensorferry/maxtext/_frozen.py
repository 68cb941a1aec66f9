"""Keeps a run's frozen model the same over a resume: the reference of DPO and RL, or distillation's teacher.

The steps hold only the trained model, so they record the frozen one's path and fingerprint.
"""

import json
from typing import Any

from tensorferry._errors import Error, MismatchError
from tensorferry._fingerprint import Fingerprint, differing_kinds
from tensorferry._tree import flatten
from tensorferry.maxtext import _allow, _entry, _plan
from tensorferry.maxtext._plan import Plan

PATH = "run.reference"
SUMS = "run.reference_sums"


def _has_reference(plan: Plan) -> bool:
    is_orpo = (plan.flags.get("dpo") or {}).get("algo") == "orpo"
    return _entry.current.has_reference and plan.role == "trained" and not is_orpo


def require_named(plan: Plan) -> None:
    """Without first weights, MaxText would make a random reference."""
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

    path = plan.flags.get("load_parameters_path")
    if _plan.frozen_record or not path or not (_has_reference(plan) or plan.role == "teacher"):
        return
    weights = flatten(nnx.state(getattr(model, "base", model), nnx.Param))[0]
    fingerprint = Fingerprint(weights)
    for leaf in weights:
        fingerprint.add(leaf.path, leaf.value)
    sums = fingerprint.as_fields()
    trained = _plan.latest() if plan.role == "teacher" else plan
    if trained.is_resume and trained.source and "base" not in _allow.words():
        stored = trained.source.provenance
        if differing := differing_kinds(json.loads(stored.get(SUMS, "{}")), sums):
            role = "teacher" if plan.role == "teacher" else "reference model"
            raise MismatchError(
                f"the {role} in {str(path)!r} is not the one that {trained.source.path!r} was trained "
                f"against, which was in {stored.get(PATH)!r}: {differing} differ",
                fix=f"load the earlier {role}, or, if the change is meant, run with {_allow.VARIABLE}=base",
            )
    _plan.frozen_record.update({PATH: str(path), SUMS: json.dumps(sums)})
