"""Saves, restores, converts and checks checkpoints of Orbax, MaxText, Flax and Hugging Face.

The signatures use three type aliases. A `PathLike` is a path, or a `gs://`, `s3://` or `hf://` URL as a
`str`. A `Size` is a number of bytes, or text such as `"512MiB"`. A `Step` is a step number or `"latest"`.
"""

from tensorferry import _core, orbax
from tensorferry._checkpoint import open, restore, save
from tensorferry._commands import check, convert, diff, generate, hf_weights, inspect, recipes, steps, verify
from tensorferry._errors import DamagedError, Error, MismatchError
from tensorferry._layers import stack_layers, unstack_layers
from tensorferry._lazy import LazyArray
from tensorferry._load import Loaded, load_state
from tensorferry._logits import record_logits
from tensorferry._manager import CheckpointManager
from tensorferry._targets import lora_targets

__version__: str = _core.version

# Tracebacks and pickles name the errors as they are imported.
Error.__module__ = DamagedError.__module__ = MismatchError.__module__ = __name__

__all__ = [
    "CheckpointManager",
    "DamagedError",
    "Error",
    "LazyArray",
    "Loaded",
    "MismatchError",
    "check",
    "convert",
    "diff",
    "generate",
    "hf_weights",
    "inspect",
    "load_state",
    "lora_targets",
    "open",
    "orbax",
    "recipes",
    "record_logits",
    "restore",
    "save",
    "stack_layers",
    "steps",
    "unstack_layers",
    "verify",
]
