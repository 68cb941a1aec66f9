"""The command line: picks the entry point, patches MaxText, and reports our errors."""

import importlib.util
import runpy
import sys

from tensorferry._errors import FIXES, Error
from tensorferry.maxtext import _allow, _converters, _exact, _flags, _patch, _sources

FINE_TUNING = "maxtext.trainers.post_train.sft.train_sft"
NOT_RESUMING = ("maxtext.inference.decode", "maxtext.utils.generate_param_only_checkpoint")
ENTRY_POINTS = (
    "maxtext.trainers.pre_train.train",
    FINE_TUNING,
    "maxtext.trainers.post_train.sft.train_sft_native",
    *NOT_RESUMING,
    "maxtext.utils.standalone_checkpointer",
)
USAGE = "\n  ".join(
    [
        "usage: python -m tensorferry.maxtext MODULE [ARGS...]\n\n"
        "ARGS are MaxText's own. MODULE is a module of yours that calls MaxText, or one of:",
        *ENTRY_POINTS,
        *_converters.CONVERTERS,
    ]
)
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
        if module in _converters.CONVERTERS:
            _converters.run(module, args)
        else:
            _run(module, args)
    except Exception as raised:
        # MaxText wraps the error of a save in one of its own.
        error = raised if isinstance(raised, Error) else raised.__cause__
        if not isinstance(error, Error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _run(module: str, args: list[str]) -> None:
    is_maxtexts = module.split(".")[0].lower() == "maxtext"
    if is_maxtexts and module not in ENTRY_POINTS:
        raise Error(f"{module} is not an entry point whose checkpoints tensorferry takes over\n\n{USAGE}")
    if not is_maxtexts and not _exists(module):
        raise Error(f"there is no module {module!r}\n\n{USAGE}")
    patch_maxtext(with_tunix=module == FINE_TUNING or (not is_maxtexts and _exists("tunix")))
    _sources.entry_point.resumes = module not in NOT_RESUMING
    _sources.entry_point.fine_tunes = module == FINE_TUNING
    sys.argv = [module, *args, *_sources.model_flags(args)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def patch_maxtext(with_tunix: bool) -> None:
    """Routes all later saves and restores of MaxText in this process through tensorferry."""
    _patch.check_versions(with_tunix)
    FIXES.update(FLAG_FIXES)
    from tensorferry.maxtext import _lora, _training, _weights

    _exact.install()
    _flags.install()
    _training.install()
    _weights.install()
    _lora.install()
    if with_tunix:
        from tensorferry.maxtext import _tunix

        _tunix.install()
