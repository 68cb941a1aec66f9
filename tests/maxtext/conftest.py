import functools

import pytest

from support import launched


@pytest.fixture(scope="session")
def grain(tmp_path_factory):
    return launched.grain_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """reference(**flags) is stock's uninterrupted run of 6 steps. Tests share it: do not change it."""

    @functools.cache
    def run(entry=launched.TRAIN, **flags):
        return launched.run(entry, tmp_path_factory.mktemp("stock"), ours=False, steps=6, **flags)

    return run
