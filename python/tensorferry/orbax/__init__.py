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
    """From here on, this process's Orbax saves and restores use tensorferry's engine.

    Orbax keeps its managers, policies, other items and commit. The keywords are those of
    `tensorferry.CheckpointManager`, and a later call replaces them. Under jax.distributed every process calls
    it. It imports neither Orbax nor JAX, so it may come before their environment variables are set.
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
