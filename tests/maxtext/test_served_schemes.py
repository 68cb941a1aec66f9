"""SmolLM2, fine-tuned in MaxText, goes from its run to each scheme and answers in transformers."""

import json
import shutil

import jax
import maxtext.trainers.post_train.sft.train_sft  # noqa: F401  Imported once, for all children.
import pytest

from support import cli, launched, stock_compressor
from support.launched import SFT

pytestmark = pytest.mark.full


def optimize():
    """A real model runs too slowly without the compiler's optimizations."""
    jax.config.update("jax_disable_most_optimizations", False)


def test_smollm2_answers_in_each_scheme_that_fits_it(smollm2, tmp_path):
    turns = [dict(role="user", content="Who rows?"), dict(role="assistant", content="The ferryman.")]
    (tmp_path / "chats.json").write_text((json.dumps(dict(messages=turns)) + "\n") * 64)
    data = dict(
        dataset_type="hf", hf_path="json", hf_train_files=tmp_path / "chats.json", train_split="train"
    )
    data |= dict(train_data_columns="[messages]", eval_interval=-1, max_target_length=64)
    flags = dict(steps=2, learning_rate=1e-3, opt_type="sgd", dtype="float32", weight_dtype="float32")
    flags |= dict(per_device_batch_size=1, remat_policy="none", checkpoint_period=100, before=optimize)
    run = launched.run(SFT, tmp_path, load_parameters_path=smollm2, **flags | data).checkpoints
    assert not cli.report("diff", run, smollm2, status=1)["equal"]

    assert "576 columns" in cli.refusal(run, tmp_path / "W4A16", "--scheme", "W4A16")
    for scheme in ("FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"):
        report = cli.convert(run, tmp_path / scheme, "--scheme", scheme, "--dtype", "bfloat16")
        assert 0.02 < report["largest_errors"][0]["relative_error"] < (0.03 if "FP8" in scheme else 0.15)
        assert "Paris" in stock_compressor.answer(tmp_path / scheme, "What is the capital of France?"), scheme
    shutil.rmtree(tmp_path)
