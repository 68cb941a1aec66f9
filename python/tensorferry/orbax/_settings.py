"""What `install` was given, for the whole process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorferry import _core
from tensorferry._options import resources

# A model's files by name, and the record of where it came from.
Model: TypeAlias = tuple[dict[str, bytes], dict[str, str]]


@dataclass
class Settings:
    is_installed: bool = False
    compress: str | None = None
    resources: _core.Resources = field(default_factory=lambda: resources(None, None))
    staging_bytes: int = 0
    # The MaxText launcher sets this. It is given an item's temporary folder and its tree.
    model_of: Callable[[str, _core.Tree], Model] = lambda folder, tree: ({}, {})


settings = Settings()
