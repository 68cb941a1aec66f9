"""Finds Grain's iterator inside MaxText's wrappers."""

from typing import Any

from tensorferry._iterator import Resumable


def grain_iterator(config: Any, iterator: Any) -> Resumable | None:
    """None for other data, whose iterators have no state, or one that does not hold their position."""
    while hasattr(iterator, "data_iterator"):
        iterator = iterator.data_iterator
    return getattr(iterator, "local_iterator", None) if config.dataset_type == "grain" else None
