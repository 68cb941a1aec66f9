"""The command line: picks the entry point, patches MaxText, and reports our errors."""

import importlib.util
import runpy
import sys

import tensorferry.orbax
from tensorferry import _core
from tensorferry._errors import FIXES, Error, logger
from tensorferry._options import model_options
from tensorferry.maxtext import _allow, _converters, _entry, _fit, _sources
from tensorferry.maxtext._arithmetic import OWN
from tensorferry.maxtext._given import given_flags

USAGE = """usage: python -m tensorferry.maxtext MODULE [ARGS...]

MODULE is any of MaxText's, such as maxtext.trainers.pre_train.train, or one of yours that calls MaxText.
ARGS are its own."""
# The package's fixes name its keywords, and here people have MaxText's flags.
FLAG_FIXES = dict(
    partial="give the flags of the model that the checkpoint holds",
    allow=f"start it as it was trained, or, if that is meant, run with {_allow.LORA_VARIABLE}={{words}}",
    new_adapter="to train a new adapter on these weights, pass them as load_parameters_path, in a run with a "
    "folder of its own",
    base="pass the base as load_parameters_path",
    conversion="set checkpoint_conversion_fn to the dotted name of a function from a dict of its tensors to "
    "the nested state; or, for a Hugging Face model, give it as load_parameters_path",
)


def main(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    module, *args = words
    try:
        if module not in _converters.CONVERTERS or not _converters.run(module, args):
            _run(module, args)
    except Exception as raised:
        # MaxText and Orbax wrap an error in ones of their own.
        error: BaseException | None = raised
        while error and not isinstance(error, Error):
            error = error.__cause__
        if not error:
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _run(module: str, args: list[str]) -> None:
    if not _exists("maxtext"):
        raise Error("MaxText is not installed", fix=_fit.ADVICE)
    if not _exists(module):
        raise Error(f"there is no module {module!r}\n\n{USAGE}")
    # MaxText's converters take flags of other meanings, and some set JAX's variables before they import it.
    if module in _converters.CONVERTERS or ".standalone_scripts." in module:
        tensorferry.orbax.install()
    else:
        patch_maxtext(_entry.of(module))
        if problem := _fit.problem("configs"):
            _do_without_flags(problem, args)
    sys.argv = [module, *args]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def patch_maxtext(entry: _entry.EntryPoint = _entry.OF_USER) -> None:
    """Routes all later saves and restores of MaxText in this process through tensorferry."""
    _entry.current = entry
    FIXES.update(FLAG_FIXES)
    tensorferry.orbax.install()
    _fit.note_version("maxtext")
    _fit.install("configs")
    if _fit.problem("configs"):
        return
    groups = ["weights", "lora"]
    groups += ["training"] * (entry.manager == "pre-training")
    groups += ["tunix"] * (entry.manager == "fine-tuning")
    for group in groups:
        _fit.install(group)
    if entry.is_tunix_trainer or (entry.is_users and _exists("tunix")):
        _fit.note_version("google-tunix")
        for group in ["tunix_steps", *["distillation"] * entry.has_teacher]:
            _fit.install(group)
            if problem := _fit.problem(group):
                logger.warning("a resume may start its data again, as without the launcher: %s", problem)


def _do_without_flags(problem: str, args: list[str]) -> None:
    """Lets a MaxText whose config cannot be patched run with the hook alone, unless that would be wrong."""
    file = args[0] if args and args[0].endswith((".yml", ".yaml")) and "=" not in args[0] else None
    given = given_flags(file, [arg for arg in args if "=" in arg], {})
    checkpoint = _sources.first_checkpoint(given, _entry.current.resumes)[0]
    model = checkpoint and _core.Model.of(checkpoint, model_options(None, None, None))
    if needed := [word for word in (model.arguments() if model else ()) if word.startswith(f"{OWN}.")]:
        raise Error(
            f"this model needs {needed[0]}, which this MaxText does not fit: {problem}", fix=_fit.ADVICE
        )
    if _entry.current is _entry.PRE_TRAINING and (given.get("lora") or {}).get("enable_lora"):
        raise Error(f"pre-training would ignore lora.enable_lora: {problem}", fix=_fit.ADVICE)
    logger.warning("MaxText runs with the hook alone, and its steps do not record their model: %s", problem)
