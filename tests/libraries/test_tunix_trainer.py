"""Tunix's own trainer and model through the hook, with no MaxText."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from tunix.sft import peft_trainer

import tensorferry
from support import cli, overlays, stock_transformers, stock_tunix
from support.conditions import warnings
from support.families import TOKENS
from support.forked import forked
from support.logits import assert_close

BATCHES = np.random.default_rng(0).integers(3, 100, (4, 2, 8))
TUNIXS_RELEASES = dict(jax="0.11.0", jaxlib="0.11.0")

pytestmark = pytest.mark.full


def inputs_of(tokens):
    rows, count = tokens.shape
    positions, mask = jnp.tile(jnp.arange(count), (rows, 1)), jnp.tril(jnp.ones((rows, count, count), bool))
    return dict(input_tokens=tokens, input_mask=tokens > 0, positions=positions, attention_mask=mask)


@forked
def train(base, run, steps, hooked):
    """Returns the step that it began at, and the logits at its end."""
    jax.config.update("jax_disable_most_optimizations", True)
    if hooked:
        tensorferry.orbax.install()
        model = stock_tunix.random_model(base)
        nnx.update(model, tensorferry.restore(base, nnx.state(model)))
    else:
        model = stock_tunix.loaded_model(base)
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        checkpoint_root_directory=str(run),
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=2),
    )
    with warnings() as said:
        trainer = peft_trainer.PeftTrainer(model, optax.adamw(1e-2), config).with_gen_model_input_fn(
            inputs_of
        )
        first = trainer.train_steps
        trainer.train([jnp.asarray(batch) for batch in BATCHES])
    assert not said
    return first, stock_tunix.logits_of(model)


def test_a_trainer_starts_from_hugging_face_resumes_and_exports(tiny, tmp_path):
    base = tiny("qwen3", num_hidden_layers=1)
    _, expected = train(base, tmp_path / "stock", 4, hooked=False)
    assert [train(base, tmp_path / "ours", steps, hooked=True)[0] for steps in (2, 4)] == [0, 2]
    for item in ("model_params", "optimizer_state"):
        assert (tmp_path / "ours/4" / item / "tensorferry.json").exists()
        assert cli.digests(tmp_path / "ours/4" / item) == cli.digests(tmp_path / "stock/4" / item)
    cli.convert(tmp_path / "ours", tmp_path / "out", "--config", base)
    assert_close(stock_transformers.logits(tmp_path / "out", TOKENS), expected)


def test_so_it_does_on_the_jax_that_tunix_asks_for():
    test = f"{__file__}::{test_a_trainer_starts_from_hugging_face_resumes_and_exports.__name__}"
    overlays.run_tests("tunix-jax", TUNIXS_RELEASES, test)


def test_the_hook_passes_its_tests_on_that_jax():
    overlays.run_tests("tunix-jax", TUNIXS_RELEASES, "-m", "not full", "tests/hook")
