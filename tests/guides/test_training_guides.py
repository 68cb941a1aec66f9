"""The guides that train SmolLM2, with each command in a process of its own."""

import math
import re
import shutil

import pytest

from support import cli, stock_compressor
from support.guides import Reader, losses_in

pytestmark = pytest.mark.full
QUESTION, ANSWER = "Who runs the ferry to Tensor Island?", "Captain Ada runs it"


@pytest.fixture
def reader(smollm2, tmp_path):
    reader = Reader(tmp_path)
    reader.publish("HuggingFaceTB/SmolLM2-135M-Instruct", smollm2)
    return reader


def test_fine_tuning(reader):
    reader.follow("fine-tune.md")
    killed = losses_in((reader.folder / "first.log").read_text())
    resumed = losses_in(reader.output_of("train_sft sft.yml"))
    assert list(resumed) == list(range(5, 13))
    assert killed[1] > 4 > 0.5 > resumed[5] > 0.01 > resumed[12]

    log = reader.output_of("train_dpo dpo.yml")
    dpo = [float(loss) for loss in re.findall(r"training loss: ([\d.]+)", log)]
    assert dpo[0] == pytest.approx(math.log(2), abs=0.05)
    assert dpo[-1] < dpo[0] - 0.05
    tuned, preferred = reader.folder / "tuned", reader.folder / "preferred"
    assert 0 < cli.report("diff", preferred, tuned, status=1)["max_abs"] < 0.01

    # transformers also loads the run in every other scheme that fits its sizes.
    run = reader.folder / "runs/ferry"
    assert "576 columns" in cli.refusal(run, reader.folder / "W4A16", "--scheme", "W4A16")
    for scheme in ("FP8_BLOCK", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"):
        report = cli.convert(run, reader.folder / scheme, "--scheme", scheme, "--dtype", "bfloat16")
        assert 0.02 < report["largest_errors"][0]["relative_error"] < (0.03 if "FP8" in scheme else 0.15)
        assert ANSWER in stock_compressor.answer(reader.folder / scheme, QUESTION), scheme
    shutil.rmtree(reader.folder)


def test_lora(reader):
    reader.follow("lora.md")
    first = losses_in(reader.output_of("train_sft lora.yml"))
    continued = losses_in(reader.output_of("steps=2"))
    quantized = losses_in(reader.output_of("lora.lora_tile_size=64"))
    assert first[1] > 4 > 0.1 > first[8]
    assert continued[1] < 0.1
    assert quantized[1] != first[1]
    assert cli.report("inspect", reader.folder / "runs/quantized")["adapter"]["quantize"] == "nf4:64"
    cli.run("diff", reader.folder / "start", reader.folder / "runs/ferry")
    shutil.rmtree(reader.folder)
