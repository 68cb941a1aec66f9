"""The guide for a checkpoint that does not load, on copies of SmolLM2 that are broken as it describes."""

import os
import re
import shutil

import numpy as np
import pytest
import safetensors

import tensorferry
from support import cli, stock_maxtext
from support.conditions import damage
from support.guides import FOLDER, Reader
from support.weights import edited

PAGE = (FOLDER / "troubleshooting.md").read_text()
TRUNCATED, POINTER, OTHER_LAYOUT = re.findall(r"^> `(.*)`$", PAGE, re.MULTILINE)


def with_config_alone(model, folder):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    return folder


def overflow(weights):
    weights["model.layers.11.mlp.down_proj.weight"][:2] = np.nan


def forget_a_transpose(weights):
    name = "model.layers.7.self_attn.o_proj.weight"
    weights[name] = weights[name].T


def break_copies(model, folder):
    shutil.copytree(model, folder / "SmolLM2")
    os.truncate(shutil.copytree(model, folder / "download") / "model.safetensors", 100 << 20)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
    (with_config_alone(model, folder / "clone") / "model.safetensors").write_text(pointer)
    edited(model, folder / "diverged", overflow)
    edited(model, folder / "suspect", forget_a_transpose)

    cli.convert(model, folder / "ckpt")
    state = tensorferry.restore(folder / "ckpt")
    for step in ("100", "200"):
        shutil.copytree(folder / "ckpt/0", folder / "run" / step)
    damage(folder / "run/200", "flipped")
    tensorferry.save(folder / "stock-run/0/items", state)


def test_each_failure_is_diagnosed_as_the_guide_shows(smollm2, tmp_path):
    reader = Reader(tmp_path)
    folder = reader.folder
    break_copies(smollm2, folder)
    reader.follow("troubleshooting.md")
    cli.run("diff", folder / "exported", smollm2)
    assert not (folder / "unused").exists()

    for name, message in (("download", TRUNCATED), ("clone", POINTER)):
        with pytest.raises(safetensors.SafetensorError, match=re.escape(message)):
            safetensors.safe_open(folder / name / "model.safetensors", "numpy")

    (with_config_alone(smollm2, folder / "pickled") / "pytorch_model.bin").write_text("pickle")
    (folder / "run/100").rename(folder / "run/100.orbax-checkpoint-tmp")
    shutil.rmtree(folder / "run/200")
    said = [
        cli.error("check", folder / "pickled"),
        cli.error("check", folder / "run"),
        cli.run("check", smollm2, "--against", smollm2, "--layout", "scanned", status=1).stdout,
    ]
    quoted = re.findall(r"^\| `(.*?)` \|", PAGE.partition("## Other messages")[2], re.MULTILINE)
    assert all(message in output for message, output in zip(quoted, said, strict=True))
    shutil.rmtree(folder)


def test_maxtext_says_what_the_guide_quotes(tiny, tmp_path):
    arguments = cli.convert(tiny("llama2"), tmp_path / "ckpt")["maxtext_args"]
    with pytest.raises(ChildProcessError, match=re.escape(OTHER_LAYOUT)):
        stock_maxtext.logits(arguments, [[1, 2]], scan_layers=False)
