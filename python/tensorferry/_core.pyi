from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Path: TypeAlias = tuple[str | int, ...]
_Shape: TypeAlias = tuple[int, ...]
_Bytes: TypeAlias = NDArray[np.uint8]

class _Exchange(Protocol):
    rank: int
    size: int
    def __call__(self, message: bytes) -> list[bytes]: ...

version: str

class Resources:
    def __init__(self, memory: str, threads: int, /) -> None: ...
    @property
    def budget(self) -> int: ...

class ModelOptions:
    def __init__(self, config: str, model: str, recipe: str, /) -> None: ...

class Tree:
    def __init__(self) -> None: ...
    def add_leaf(self, path: _Path, kind: str, text: str, /) -> None: ...
    def set_type(self, dtype: str, shape: _Shape, /) -> None: ...
    def set_shards(
        self,
        shard_shape: _Shape,
        shards: Sequence[tuple[_Shape, _Bytes | Callable[[_Shape, _Shape], _Bytes]]],
        is_fleeting: bool,
        /,
    ) -> None: ...
    def restack(
        self, scanned: bool, is_cache: bool, dense_layers: int, model: ModelOptions, /
    ) -> list[tuple[_Path, _Shape, _Shape, _Shape, _Shape, _Shape]]: ...

class Checkpoint:
    def __init__(self, path: str, step: int | None, item: str, /) -> None: ...
    @property
    def path(self) -> str: ...
    @property
    def step(self) -> int | None: ...
    @property
    def is_safetensors(self) -> bool: ...
    @property
    def notes(self) -> list[str]: ...
    @property
    def metadata(self) -> str: ...
    @property
    def iterator_states(self) -> list[str]: ...
    def leaves(self) -> list[tuple[_Path, str, str, str, _Shape]]: ...
    def has_optimizer(self) -> bool: ...
    def survey(self) -> list[str]: ...
    def with_tree(self, tree: Tree, /) -> Checkpoint: ...
    def adapted(
        self, target: Tree, partial: bool, weights_only: bool, model: ModelOptions, /
    ) -> Checkpoint: ...
    def read(
        self, requests: list[tuple[int, _Shape, _Shape, _Bytes]], resources: Resources, /
    ) -> list[str]: ...

class Run:
    def __init__(
        self,
        folder: str,
        local_folder: str,
        interval_keep_period_local_interval_local_keep: _Shape,
        item: str,
        compress: str,
        resources: Resources,
        exchange: _Exchange | None,
        copy_exchange: _Exchange | None,
        /,
    ) -> None: ...
    def should_save(self, step: int, /) -> bool: ...
    def save(self, step: int, tree: Tree, metadata: str, iterator_state: str, force: bool, /) -> bool: ...
    def wait(self) -> None: ...
    def raise_failure(self) -> None: ...
    def steps(self) -> set[int]: ...
    def peek(self, step: int, /) -> Checkpoint: ...
    def restore(
        self, step: int | None, attempt: Callable[[Checkpoint], None], notes: list[str], /
    ) -> int | None: ...

def run_command(words: Sequence[str], /) -> str: ...
def save(
    path: str,
    tree: Tree,
    overwrite: bool,
    metadata: str,
    compress: str,
    resources: Resources,
    exchange: _Exchange | None,
    /,
) -> None: ...
def load(
    run: Run | None,
    hugging_face: str,
    weights: str,
    state: str,
    has_conversion: bool,
    exchange: _Exchange | None,
    attempt: Callable[[Checkpoint, int], None],
    notes: list[str],
    /,
) -> int: ...
