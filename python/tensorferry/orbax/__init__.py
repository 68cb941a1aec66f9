"""Sends the arrays of Orbax's saves and restores through tensorferry's engine."""

import importlib.util

from tensorferry._errors import Error
from tensorferry._options import Size, bytes_in, checked, resources
from tensorferry.orbax._importing import once_imported
from tensorferry.orbax._settings import settings

__all__ = ["install"]


@checked
def install(
    *,
    compress: str | None = None,
    memory: Size | None = None,
    staging_memory: Size | None = None,
    threads: int | None = None,
) -> None:
    """Makes this process's later Orbax saves and restores write and read arrays through tensorferry.

    Orbax still manages the steps, applies its policies, saves the other items and commits. Under
    `jax.distributed`, every process must make the call. It imports neither Orbax nor JAX, so it may come
    before their environment variables are set. A later call replaces the settings.

    Args:
        compress: `"none"`, `"zstd"` or `"planes"`. The default is `"planes"` in a bucket and `"none"`
            elsewhere.
        memory: The memory budget for each item that is being saved or restored.
        staging_memory: The limit on the host copies of each item that is being saved.
        threads: The number of compute threads. The default is one per CPU.
    """
    if compress not in (None, "none", "zstd", "planes"):
        raise ValueError(f"compress is 'none', 'zstd' or 'planes', not {compress!r}")
    limits = resources(memory, threads), bytes_in("staging_memory", staging_memory)
    if not (importlib.util.find_spec("orbax") and importlib.util.find_spec("orbax.checkpoint")):
        raise Error("Orbax is not installed", fix="pip install orbax-checkpoint")
    settings.compress = compress
    settings.resources, settings.staging_bytes = limits
    if not settings.is_installed:
        settings.is_installed = True
        once_imported("orbax.checkpoint", _hook_orbax)


def _hook_orbax() -> None:
    from tensorferry.orbax import _restoring, _saving

    _saving.install()
    _restoring.install()
