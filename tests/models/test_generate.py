"""Greedy decoding against transformers'."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import tensorferry
from support import cli, stock_transformers
from support.families import TOKENS, families
from support.weights import edited


def generated(checkpoint, ids, count, *flags):
    return cli.report("generate", checkpoint, "--ids", ",".join(map(str, ids)), "--max-tokens", count, *flags)


@pytest.mark.parametrize("family", families("deepseek2", "gemma4-moe", "gpt-oss", "llama4", "qwen3.5-moe"))
def test_the_cache_gives_the_tokens_of_transformers(tiny, tmp_path, family):
    cli.convert(tiny(family), tmp_path / "maxtext", "--layout", "unscanned")
    ids = TOKENS[0][:5]
    assert generated(tmp_path / "maxtext", ids, 24)["ids"] == stock_transformers.greedy(tiny(family), ids, 24)


def test_a_prompt_longer_than_a_piece(tiny):
    ids = np.random.default_rng(0).integers(3, 100, 450).tolist()
    model = tiny("qwen3.5-moe")
    assert generated(model, ids, 8)["ids"] == stock_transformers.greedy(model, ids, 8)


def test_the_converted_smollm2_speaks(smollm2, tmp_path):
    cli.convert(smollm2, tmp_path / "maxtext")
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    prompt = "Once upon a time, a ferry"
    ids = tokenizer.encode(prompt).ids
    expected = stock_transformers.greedy(smollm2, ids, 64)
    assert len(expected) == 64
    report = tensorferry.generate(tmp_path / "maxtext", prompt=prompt)
    assert (report["ids"], report["text"]) == (expected, tokenizer.decode(expected))
    assert generated(tmp_path / "maxtext", ids, 4, "--memory", "96MiB")["ids"] == expected[:4]

    question = "<|im_start|>user\nName the capital of France in one word.<|im_end|>\n<|im_start|>assistant\n"
    command = [sys.executable, "-m", "tensorferry", "generate", tmp_path / "maxtext", "--prompt", question]
    environment = os.environ | dict(PYTHONPATH=str(cli.PROGRAM.parent / "python"))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert "the last is a stop token" in done.stderr


def test_the_generation_config_has_the_last_word_on_stopping(tiny, tmp_path):
    model = edited(tiny("llama2"), tmp_path / "model", eos_token_id=None)
    ids = generated(model, [5, 6], 12)["ids"]
    assert len(ids) == 12
    (model / "generation_config.json").write_text(json.dumps(dict(eos_token_id=[999, ids[4]])))
    report = generated(model, [5, 6], 12)
    assert (report["ids"], report["stopped"]) == (ids[: ids.index(ids[4]) + 1], True)
    assert cli.run("generate", model, "--ids", "5,6").stdout == ",".join(map(str, report["ids"])) + "\n"


def test_what_cannot_be_decoded_is_refused(tiny, tmp_path):
    model = tiny("llama2")
    assert "there is no token 112" in cli.error("generate", model, "--ids", "5,112")
    assert "--prompt" in cli.error("generate", model)
    assert "Python package" in cli.error("generate", model, "--prompt", "Hello")
    with pytest.raises(tensorferry.Error, match=r"has no tokenizer\.json"):
        tensorferry.generate(model, prompt="Hello")
    broken = edited(model, tmp_path / "nan", lambda weights: weights["model.norm.weight"].fill(np.nan))
    assert "NaN" in cli.error("generate", broken, "--ids", "5")
