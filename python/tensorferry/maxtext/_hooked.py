"""Has the steps that Orbax's manager saves record their model, as those of our manager do."""

import functools
from collections.abc import Callable

from tensorferry import _core
from tensorferry._options import absolute
from tensorferry.maxtext import _entry, _record
from tensorferry.maxtext._plan import Plan
from tensorferry.orbax._settings import Model, settings

MODEL_ITEMS = ("items", "default", "model_params")

# For each checkpoint_dir, the function that returns the model of its steps.
_models: dict[str, Callable[[], Model]] = {}


def follow(plan: Plan) -> None:
    """Raises if the run's newest step holds another model than the plan's."""
    entry, folder = _entry.current, plan.config.checkpoint_dir
    if plan.role != "trained" or not folder:
        return

    def require_same_model() -> None:
        if plan.is_resume and plan.source:
            _record.require_same_model(plan, plan.source, with_structure=True)

    @functools.cache
    def model() -> Model:
        # A module of the user's may only read the run, so it is not stopped before it saves.
        require_same_model()
        return _record.model_of(plan)

    if not entry.is_users and plan.for_orbax:
        require_same_model()
    # RL makes further configs of the run, for samplers that load nothing.
    key = absolute(str(folder)).rstrip("/")
    if plan.source or key not in _models:
        _models[key] = model
    settings.model_of = _model_of


def _model_of(folder: str, tree: _core.Tree) -> Model:
    item = absolute(folder)
    # Orbax may have given the folder a temporary name, with a suffix after a dot.
    if item.rstrip("/").rpartition("/")[2].partition(".")[0] in MODEL_ITEMS:
        for run, model in _models.items():
            if item.startswith(f"{run}/"):
                return model()
    return {}, {}
