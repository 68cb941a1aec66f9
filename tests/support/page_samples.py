"""The tiny checkpoints and the training job that the docs' examples speak of."""

import functools
import shutil
import string

import numpy as np
import pytest
import qwix
import tokenizers

import tensorferry
from support import cli, lora_job, stock_peft, stock_transformers, training
from support.families import TOKENS, decoder


def with_tokenizer(model, folder):
    shutil.copytree(model, folder)
    letters = {letter: number for number, letter in enumerate(string.printable)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")


def save_run(checkpoint, folder):
    """Like MaxText's own, it carries no config.json."""
    weights = tensorferry.restore(checkpoint)["params"]
    with tensorferry.CheckpointManager(folder) as manager:
        for step in (100, 200):
            moments = [dict(count=np.int32(step), mu=weights, nu=weights)]
            manager.save(step, dict(params=weights, opt_state=moments, step=np.int32(step)))


# Each writes the sample at `to`. `get` gives another sample, or with "tiny" the tests' Qwen3.
MAKERS = {
    "Qwen3-4B": lambda get, to: with_tokenizer(get("tiny"), to),
    "Qwen3-0.6B": lambda get, to: with_tokenizer(get("tiny"), to),
    "hf-model": lambda get, to: with_tokenizer(get("tiny"), to),
    "Phi-3-mini": lambda get, to: stock_transformers.make_model(to, decoder("phi3", 48, 4, 2, 80, 2)),
    "ckpt": lambda get, to: cli.convert(get("Qwen3-4B"), to),
    "lora": lambda get, to: stock_peft.make_adapter(get("Qwen3-4B"), to, TOKENS),
    "run/checkpoints": lambda get, to: save_run(get("ckpt"), to),
    "tuned/checkpoints": lambda get, to: cli.convert(get("lora"), to, "--config", get("Qwen3-4B")),
    "tunix-run": lambda get, to: cli.convert(get("Qwen3-4B"), to, "--to", "tunix"),
    "tunix-lora-run": lambda get, to: cli.convert(
        get("lora"), to, "--to", "tunix", "--config", get("Qwen3-4B")
    ),
    "ref.safetensors": lambda get, to: stock_transformers.record(get("Qwen3-4B"), to, TOKENS),
}
NAMES = list(MAKERS)


@pytest.fixture(scope="session")
def samples(tiny, tmp_path_factory):
    """samples(name) is the path of one."""
    folder = tmp_path_factory.mktemp("samples")

    @functools.cache
    def get(name):
        if name == "tiny":
            return tiny("qwen3")
        MAKERS[name](get, folder / name)
        return folder / name

    for name in NAMES:
        get(name)
    return get


def names_for(code):
    """What a Python example may take for granted."""
    names = dict(tensorferry=tensorferry, qwix=qwix, batches=training.batches(), step=1, steps=2)
    if "qwix" in code:
        setup = lora_job.Setup(qtype="nf4", tile=16, rank=16, alpha=32)
        names |= dict(make_state=lora_job.traced_init(setup), abstract_state=lora_job.target_of(setup))
        names |= dict(model=lora_job.NnxModel(0))
    elif "state" in code:
        step = training.compiled_step("nnx", 1)
        names |= dict(make_state=training.nnx_init, abstract_state=training.shapes("nnx", 1))
        names |= dict(state=training.fresh("nnx", 1), train_step=lambda *given: step(*given, True)[0])
    return names
