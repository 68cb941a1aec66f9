"""The command lines of MaxText's converters, in a real `python -m`."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

from support import cli, stock_orbax, stock_peft
from support.conditions import assert_mentions
from support.families import TOKENS
from support.weights import assert_same_weights

TO_MAXTEXT = "maxtext.checkpoint_conversion.to_maxtext"
TO_HUGGING_FACE = "maxtext.checkpoint_conversion.to_huggingface"

ON_THE_CPU = "hardware=cpu skip_jax_distributed_system=true"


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


def publish(hub, name, **revisions):
    """Serves the folders under that name, and returns the variables with which a launch reads them."""
    hub.revisions |= revisions
    hub.api.answer = lambda request, body: hub.answer(
        dataclasses.replace(request, path=request.path.replace(name, "org/model")), body
    )
    return dict(HF_HUB_OFFLINE="0")


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter") / "peft"
    stock_peft.make_adapter(tiny("qwen3"), folder, TOKENS)
    return folder


def test_the_lines_of_maxtexts_guide_take_the_model_from_the_hub(tiny, hub, tmp_path):
    model = shutil.copytree(tiny("llama3.1"), tmp_path / "published")
    (model / "tokenizer_config.json").write_text("{}")
    online = publish(hub, "meta-llama/Llama-3.1-8B-Instruct", main=model)
    hub.token = "secret"
    common = f"model_name=llama3.1-8b-Instruct use_multimodal=false {ON_THE_CPU}"
    line = f"{common} base_output_directory=out scan_layers=True --save_dtype=bfloat16"
    line += " checkpoint_storage_use_zarr3=1 checkpoint_storage_use_ocdbt=1"
    assert "restricted" in launch(TO_MAXTEXT, line, tmp_path, status=2, **online)
    launch(TO_MAXTEXT, f"{line} hf_access_token=secret", tmp_path, **online)
    assert cli.digests(tmp_path / "out") == cli.imported(model, tmp_path / "own", "--dtype", "bfloat16")
    # As MaxText saves it, a checkpoint has neither config nor tokenizer.
    stock_orbax.save(tmp_path / "bare", stock_orbax.restore(tmp_path / "out/0/items"))
    line = f"{common} load_parameters_path=bare base_output_directory=back scan_layers=false"
    launch(TO_HUGGING_FACE, f"{line} weight_dtype=bfloat16", tmp_path, HF_TOKEN="secret", **online)
    cli.convert(tmp_path / "own", tmp_path / "own-back")
    assert_same_weights(tmp_path / "back", tmp_path / "own-back")
    assert (tmp_path / "back/tokenizer_config.json").is_file()


def test_an_adapter_goes_from_the_hub_to_maxtext_and_back(adapter, hub, tmp_path):
    # The lines name no config, so the factors have the sizes of the published model.
    adapter, random = shutil.copytree(adapter, tmp_path / "published"), np.random.default_rng(0)
    factors = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{factor}.weight": random.random(
            shape, "f"
        )
        for layer in range(28)
        for factor, shape in dict(A=(4, 1024), B=(2048, 4)).items()
    }
    safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")
    online = publish(hub, "someone/tuned", **{"try/2": adapter})
    line = f"model_name=qwen3-0.6b hf_lora_adapter_path=someone/tuned base_output_directory=out {ON_THE_CPU}"
    launch(TO_MAXTEXT, f"{line} --revision=try/2", tmp_path, **online)
    item = "out/qwen3-0.6b/tuned/0/items"
    assert cli.digests(tmp_path / item) == cli.imported(adapter, tmp_path / "own", "--model", "qwen3-0.6b")
    line = f"model_name=qwen3-0.6b lora.lora_restore_path={item} base_output_directory=back"
    launch(TO_HUGGING_FACE, line, tmp_path)
    assert cli.digests(tmp_path / "back") == cli.digests(adapter)
    assert json.loads((tmp_path / "back/adapter_config.json").read_text())["lora_alpha"] == 8


def test_both_converters_merge_an_adapter(tiny, adapter, tmp_path):
    model = tiny("qwen3")
    common = f"model_name=qwen3-0.6b load_parameters_path=base/0/items --hf_model_path={model}"
    cli.convert(model, tmp_path / "base")
    launch(TO_MAXTEXT, f"{common} hf_lora_adapter_path={adapter} base_output_directory=in", tmp_path)
    merged = cli.imported(model, tmp_path / "own", "--adapter", adapter)
    assert cli.digests(tmp_path / "in") == merged != cli.digests(tmp_path / "base")
    # As MaxText's fine-tuning saves it, an adapter has no settings.
    item = cli.convert(adapter, tmp_path / "import")["destination"]
    stock_orbax.save(tmp_path / "model_params", stock_orbax.restore(item))
    line = f"{common} lora.lora_restore_path=model_params base_output_directory=out"
    assert "--lora-alpha is lora.lora_alpha" in launch(TO_HUGGING_FACE, line, tmp_path, status=2)
    for wrong in ("lora.lora_alpha=eight", "lora.lora_alpha=8 weight_dtype=int3"):
        said = launch(TO_HUGGING_FACE, f"{line} {wrong}", tmp_path, status=2)
        assert wrong.rpartition("=")[2] in said
    launch(TO_HUGGING_FACE, f"{line} lora.lora_rank=4 lora.lora_alpha=8", tmp_path)
    assert cli.imported(tmp_path / "out", tmp_path / "again") == merged


def test_variables_count_and_an_output_is_replaced_only_when_asked(tiny, tmp_path):
    line = f"hf_model_path={tiny('qwen3')} base_output_directory=out"
    launch(TO_MAXTEXT, line, tmp_path)
    assert "add --overwrite" in launch(TO_MAXTEXT, line, tmp_path, status=2)
    launch(TO_MAXTEXT, f"--overwrite {line}", tmp_path, M_SCAN_LAYERS="false")
    assert cli.report("inspect", tmp_path / "out")["layout"] == "unscanned"


def test_a_local_model_goes_there_and_back(tiny, tmp_path):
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
