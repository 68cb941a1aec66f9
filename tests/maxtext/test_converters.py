"""The command lines of MaxText's converters, in a real `python -m`."""

import os
import subprocess
import sys

import pytest

from support import cli
from support.conditions import assert_mentions
from support.weights import assert_same_weights

TO_MAXTEXT = "maxtext.checkpoint_conversion.to_maxtext"
TO_HUGGING_FACE = "maxtext.checkpoint_conversion.to_huggingface"


def launch(module, line, folder, status=0, **variables):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tensorferry.maxtext", module, *line.split()],
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | dict(PYTHONPATH=str(cli.ROOT / "build/python"), HF_HUB_OFFLINE="1") | variables,
    )
    lines = done.stderr.splitlines()
    said = "\n".join(line for line in lines if not line.startswith("import time:")) + "\n" + done.stdout
    assert done.returncode == status, said
    assert not {line.split("|")[-1].strip() for line in lines} & {"maxtext", "jax"}
    return said


def test_the_lines_of_maxtexts_guide_go_there_and_back(tiny, tmp_path):
    model = tiny("qwen3")
    said = launch(
        TO_MAXTEXT,
        "src/maxtext/configs/base.yml model_name=qwen3-0.6b hf_access_token=unused base_output_directory=out "
        "scan_layers=false use_multimodal=false hardware=cpu skip_jax_distributed_system=true "
        "checkpoint_storage_use_zarr3=0 checkpoint_storage_use_ocdbt=0 --lazy_load_tensors=True "
        f"--save_dtype=bfloat16 --simulated_cpu_devices_count 16 --hf_model_path={model}",
        tmp_path,
    )
    assert "out/0/items" in said
    assert "without effect" not in said
    assert (tmp_path / "out/0/items/step/.zarray").is_file()
    assert cli.digests(tmp_path / "out") == cli.imported(model, tmp_path / "own", "--layout", "unscanned")
    launch(
        TO_HUGGING_FACE,
        "model_name=qwen3-0.6b load_parameters_path=out/0/items base_output_directory=back scan_layers=false "
        "use_multimodal=false hardware=cpu skip_jax_distributed_system=true weight_dtype=bfloat16 "
        f"--override_model_architecture --hf_model_path={model}",
        tmp_path,
    )
    assert_same_weights(tmp_path / "back", model)


def test_settings_come_from_a_config_file_and_its_parent(tiny, tmp_path):
    (tmp_path / "parent.yml").write_text("base_config: base.yml\nscan_layers: false\nrun_name: first\n")
    (tmp_path / "job.yml").write_text("base_config: parent.yml\nrun_name: job\nsteps: 5\n")
    said = launch(TO_MAXTEXT, f"job.yml hf_model_path={tiny('llama2')} save_dtype=float32", tmp_path)
    assert "without effect here: steps" in said
    made = cli.report("inspect", tmp_path / "tmp/job")
    assert made["layout"] == "unscanned"
    assert {tensor["dtype"] for tensor in made["tensors"] if tensor["shape"]} == {"float32"}


@pytest.mark.parametrize(
    ("module", "line", "words"),
    [
        (TO_MAXTEXT, "model_name=qwen3-0.6b --shard=2", ["'--shard=2'"]),
        (TO_MAXTEXT, "model_name=unheard", ["model_name=unheard"]),
        (TO_MAXTEXT, "scan_layers=perhaps", ["scan_layers", "'perhaps'"]),
        (TO_MAXTEXT, "absent.yml", ["absent.yml"]),
        (TO_HUGGING_FACE, "model_name=qwen3-0.6b", ["load_parameters_path"]),
    ],
)
def test_a_bad_line_is_named_and_writes_nothing(tmp_path, module, line, words):
    assert_mentions(launch(module, line, tmp_path, status=2), "error: ", *words)
    assert list(tmp_path.iterdir()) == []
