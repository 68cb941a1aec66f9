"""Saves, restores, converts and checks checkpoints of Orbax, MaxText, Flax and Hugging Face."""

from tensorferry import _core
from tensorferry._checkpoint import open, restore, save
from tensorferry._commands import check, convert, diff, inspect, recipes
from tensorferry._errors import DamagedError, Error, MismatchError
from tensorferry._layers import stack_layers, unstack_layers
from tensorferry._lazy import LazyArray
from tensorferry._load import Loaded, load_state
from tensorferry._manager import CheckpointManager
from tensorferry._targets import lora_targets

__version__: str = _core.version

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
    "inspect",
    "load_state",
    "lora_targets",
    "open",
    "recipes",
    "restore",
    "save",
    "stack_layers",
    "unstack_layers",
]
