"""SmolLM2-135M-Instruct from Hugging Face to MaxText and back."""

import numpy as np
import pytest
import tokenizers

from support import cli, stock_maxtext, stock_transformers
from support.weights import assert_same_weights

TEXT = (
    "The ferry left at dawn with 40 tonnes of timber, 2 trucks and 1 nervous horse, bound for Oslo, Norway."
)
LAYOUTS = ["scanned", "unscanned"]


# Compiling 30 separate layers takes minutes.
@pytest.mark.full
@pytest.mark.parametrize("layout", ["scanned", pytest.param("unscanned", marks=pytest.mark.full)])
def test_maxtext_meets_the_logits_of_transformers(smollm2, tmp_path, layout):
    ids = [tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(TEXT).ids[:24]]
    args = cli.convert(smollm2, tmp_path / "maxtext", "--layout", layout)["maxtext_args"]
    expected = stock_transformers.logits(smollm2, ids)
    np.testing.assert_allclose(stock_maxtext.logits(args, ids), expected, rtol=0, atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_maxtext_trains_a_step(smollm2, tmp_path, layout):
    args = cli.convert(smollm2, tmp_path / "maxtext", "--layout", layout)["maxtext_args"]
    cheap = dict(opt_type="sgd", dtype="float32", remat_policy="none", save_checkpoint_on_completion=False)
    (loss,) = stock_maxtext.train(args, tmp_path / "training", **cheap)
    assert np.isfinite(loss)
    # The step's checkpoint is one small update away from the source, and nowhere near a random start.
    run = tmp_path / "training/run/checkpoints"
    assert cli.report("diff", run, smollm2, "--config", smollm2, "--atol", "0.01")["equal"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_way_back_gives_the_original_folder(smollm2, tmp_path, layout):
    cli.convert(smollm2, tmp_path / "maxtext", "--layout", layout)
    back = tmp_path / "back"
    assert cli.convert(tmp_path / "maxtext", back)["rounded"] == []
    assert_same_weights(back, smollm2)
    for file in set(smollm2.iterdir()) - {smollm2 / "model.safetensors"}:
        assert (back / file.name).read_bytes() == file.read_bytes(), file.name


def test_transformers_generates_the_same_text_from_the_export(smollm2, tmp_path):
    back = tmp_path / "back"
    cli.convert(smollm2, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", back)
    question = "What is the capital of France?"
    answer = stock_transformers.chat(back, question)
    assert "Paris" in answer
    assert answer == stock_transformers.chat(smollm2, question)


def test_the_arguments_name_the_checkpoint_and_its_tokenizer(smollm2, tmp_path):
    args = stock_maxtext.parse(cli.report("convert", smollm2, "relative", cwd=tmp_path)["maxtext_args"])
    assert args["load_parameters_path"] == str(tmp_path / "relative/0/items")
    assert args["tokenizer_type"] == "huggingface"
    assert tokenizers.Tokenizer.from_file(f"{args['tokenizer_path']}/tokenizer.json").encode(TEXT).ids
