"""What the tests share: the command line, input models, and the real tools that judge the output."""

import os

import pytest

# Set before the real tools are imported: their defaults reach for accelerators, the Hub and Google Cloud.
os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1", DECOUPLE_GCLOUD="TRUE", WANDB_MODE="disabled")
# The models are tiny and the tests run side by side.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

pytest.register_assert_rewrite("support.cli", "support.training", "support.weights")
