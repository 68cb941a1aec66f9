import functools
import shutil
import subprocess

import pytest

from benchmarks import generate, shapes
from benchmarks.servers import leave_the_clouds
from support.cli import ROOT
from support.families import FAMILIES

pytest_plugins = ["support.buckets", "support.file_systems", "support.mocks"]

# For as long as the tests run, neither they nor a tool that they start can reach a cloud or its credentials.
NOWHERE = leave_the_clouds()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config_changes) is the folder of a random model. Tests share it: do not change it."""
    from support import stock_transformers  # Slow to import, and many tests do without it.

    @functools.cache
    def model(family, **changes):
        return stock_transformers.make_model(
            tmp_path_factory.mktemp(family) / "hf", FAMILIES[family] | changes
        )

    return model


@pytest.fixture(scope="module")
def midsize(tmp_path_factory):
    """A model of 270 MB, whose conversion can be caught midway."""
    shape = shapes.dense("qwen3", 1024, 3072, 8, 8, vocab_size=8000)
    folder = generate.write_model(tmp_path_factory.mktemp("model") / "hf", shape, shards=2)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real model, HuggingFaceTB/SmolLM2-135M-Instruct."""
    return ROOT / subprocess.check_output([ROOT / "scripts/download-model.sh"], text=True).strip()
