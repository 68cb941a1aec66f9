"""A run of adapters that commits another step while a test reads it."""

from support import cli
from support.weights import adapter_of


def two_step_run(model, modules, folder):
    """Returns a run that has step 1, and a function that commits a step 2 with other factors."""
    run, unfinished = folder / "run", folder / "unfinished"
    for seed, step in enumerate([run / "1", unfinished]):
        cli.convert(adapter_of(model, folder / f"adapter-{seed}", modules, seed=seed), step, "--to", "orbax")

    def commit():
        if unfinished.exists():
            unfinished.rename(run / "2")

    return run, commit
