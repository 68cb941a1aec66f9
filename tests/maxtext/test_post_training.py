"""DPO, distillation and RL, whose steps Tunix's own manager keeps, with the hook."""

import functools
import json
import math
import os
import shutil

import maxtext.trainers.post_train.distillation.train_distill
import maxtext.trainers.post_train.dpo.train_dpo  # Imported once, for all children.
import numpy as np
import pyarrow.parquet
import pytest
import yaml
from flax import linen, nnx
from maxtext.configs import types
from maxtext.input_pipeline.input_pipeline_utils import KeepFeatures
from maxtext.integration.tunix.tunix_adapter import HF_MODEL_CONFIGS
from maxtext.utils import model_creation_utils
from tunix.sft import checkpoint_manager, peft_trainer

from support import cli, launched, stock_maxtext, stock_transformers
from support.conditions import assert_mentions, full
from support.forked import forked
from support.launched import DISTILL, DPO, SFT, assert_hooked, flags_of
from support.launcher_models import LLAMA3_2, LONG, changed
from support.page_samples import with_tokenizer
from support.weights import assert_same_weights, digests, edited, one_value_changed, read_config, read_weights
from tensorferry.maxtext import _entry
from tensorferry.maxtext._launch import patch_maxtext

RL = "maxtext.trainers.post_train.rl.train_rl"
FLOAT32 = dict(dtype="float32", weight_dtype="float32")
ITEMS = ("model_params", "optimizer_state")
IDS = np.asarray(LONG)[:, :64]
# Its scaling shows within a few positions.
SCALED = LLAMA3_2 | dict(tie_word_embeddings=False)
SCALED["rope_scaling"] = SCALED["rope_scaling"] | dict(original_max_position_embeddings=32)


def same_steps(one, other):
    step = str(one.steps[-1])
    return all(
        cli.digests(one.checkpoints / step / item) == cli.digests(other.checkpoints / step / item)
        for item in ITEMS
    )


def assert_exports_trained_weights(run, base, folder):
    cli.convert(run.checkpoints, folder)
    before, after = read_weights(base), read_weights(folder)
    assert before.keys() == after.keys()
    assert digests(before) != digests(after)
    # Adam moves a weight by about the learning rate in a step, and MaxText holds the queries scaled down.
    head_dim = (
        len(before["model.layers.0.self_attn.q_proj.weight"]) / read_config(base)["num_attention_heads"]
    )
    for name, weight in before.items():
        scale = math.sqrt(head_dim) if "q_proj" in name else 1
        assert np.abs(after[name] - weight.astype("f4")).max() < 0.04 * scale, name


@pytest.fixture(scope="module")
def preferences(grain, tmp_path_factory):
    return grain | launched.preference_data(tmp_path_factory.mktemp("preferences")) | FLOAT32


def list_llama2():
    """Stock DPO needs an entry under the model's name, which it does not use."""
    HF_MODEL_CONFIGS["default"] = HF_MODEL_CONFIGS["llama3.1-8b"]


# The arguments of Llama 2 name no preset, so the Qwen3 of dpo.yml must not take its place.
@pytest.mark.parametrize("family", ["llama2", full("llama3.1")])
def test_dpo_from_hugging_face_resumes_as_stock_goes_on_and_exports(tiny, preferences, tmp_path, family):
    base = tiny(family)
    converted = flags_of(cli.convert(base, tmp_path / "maxtext"))
    stock = launched.run(
        DPO, tmp_path / "stock", ours=False, steps=4, before=list_llama2, **converted | preferences
    )
    run = functools.partial(launched.run, DPO, tmp_path / "ours", load_parameters_path=base, **preferences)
    # Orbax itself refuses a relative folder.
    first = run(steps=2, base_output_directory="ours", before=lambda: os.chdir(tmp_path))
    assert "rope_max_timescale was" in run(steps=4, rope_max_timescale=999, status=2).log
    assert "reference model" in run(steps=4, load_parameters_path=None, status=2).log
    other = edited(base, tmp_path / "other", one_value_changed)
    assert_mentions(
        run(steps=4, load_parameters_path=other, status=2).log, "reference model", "differ in out/kernel"
    )
    # The same weights in another place and format are the same reference.
    second = run(steps=4, load_parameters_path=converted["load_parameters_path"])
    assert len(first.losses) == len(second.losses) == 2
    assert first.losses | second.losses == stock.losses
    assert "reading past" not in second.log
    assert_hooked(second, *ITEMS)
    assert same_steps(second, stock)
    assert_exports_trained_weights(second, base, tmp_path / "out")


def test_dpo_stops_for_an_adapter_that_it_would_ignore(tiny, preferences, tmp_path):
    flags = preferences | {"lora.enable_lora": True, "load_parameters_path": tiny("llama3.1")}
    assert_mentions(launched.run(DPO, tmp_path, status=2, **flags).log, "would ignore lora.enable_lora")


def logits_of(model):
    positions = np.arange(IDS.shape[1])[None]
    with linen.logical_axis_rules(model.config.logical_axis_rules):
        forward = nnx.jit(lambda model: model(IDS, positions, np.ones_like(IDS), enable_dropout=False))
        return np.asarray(forward(model))


def keep_first_logits(file):
    """In the child: writes the logits of the student and of the teacher before they train."""

    def train(self, *args, stock=peft_trainer.PeftTrainer.train, **keywords):
        np.save(file, [logits_of(self.model.student_model), logits_of(self.model.teacher_model)])
        return stock(self, *args, **keywords)

    peft_trainer.PeftTrainer.train = train


def offline_data(folder):
    """The flags that distil from a teacher's stored logits, in a file that this writes."""
    rows = dict(text=[5, 6, 7, 8], top_k_logits=4 * [[1.0, 0.5]], top_k_indices=4 * [[6, 7]])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(400 * [rows]), folder / "offline.parquet")
    return dict(offline_data_dir=folder / "offline.parquet", before=read_lists_as_arrays)


def read_lists_as_arrays():
    """In the child: MaxText would keep a parquet file's nested lists as arrays of objects."""
    stock = KeepFeatures.map
    KeepFeatures.map = lambda self, row: {k: np.array(list(v)) for k, v in stock(self, row).items()}


@pytest.mark.full
@pytest.mark.parametrize("data", ["grain", "hf"])
def test_distillation_of_two_models_from_hugging_face_resumes_and_exports(grain, tmp_path, data):
    """Only the student needs the launcher's arithmetic, and the teacher's config names the same run."""
    student = stock_transformers.make_model(tmp_path / "student", SCALED)
    teacher = changed("qwen3", vocab_size=SCALED["vocab_size"], tie_word_embeddings=False)
    teacher = stock_transformers.make_model(tmp_path / "teacher", teacher)
    if data == "hf":
        with_tokenizer(teacher, tokenizer := tmp_path / "tokenizer")
        settings = dict(tokenizer_class="PreTrainedTokenizerFast", pad_token="0", unk_token="1")
        (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))
        grain = grain | dict(dataset_type="hf", hf_path="parquet", hf_train_files=grain["grain_train_files"])
        grain |= dict(tokenizer_type="huggingface", tokenizer_path=tokenizer)
    shared = stock_maxtext.LOCAL | FLOAT32 | dict(per_device_batch_size=2, max_target_length=64)
    settings = shared | dict(base_config="post_train/distillation.yml", run_name="run")
    settings["teacher_overrides"] = dict(load_parameters_path=str(teacher))

    def run(name, **options):
        file = tmp_path / f"{name}.yml"
        file.write_text(yaml.safe_dump(settings | dict(base_output_directory=str(tmp_path / name))))
        flags = shared | grain | {"student_overrides.load_parameters_path": student}
        return launched.run(DISTILL, tmp_path / name, file=file, **flags | options)

    whole = run("whole", steps=4, before=functools.partial(keep_first_logits, tmp_path / "logits.npy"))
    for logits, model in zip(np.load(tmp_path / "logits.npy"), (student, teacher), strict=True):
        np.testing.assert_allclose(logits, stock_transformers.logits(model, IDS.tolist()), rtol=0, atol=1e-3)
    # The schedule follows `steps`, so the stopped run is a copy of this one's first half.
    shutil.copytree(whole.checkpoints / "2", tmp_path / "parts/run/checkpoints/2")
    shutil.move(student, tmp_path / "elsewhere")
    teacher.rename(tmp_path / "first-teacher")
    edited(tmp_path / "first-teacher", teacher, one_value_changed)
    assert_mentions(run("parts", steps=4, status=2).log, "the teacher is not", "TENSORFERRY_ALLOW=base")
    shutil.rmtree(teacher)
    edited(tmp_path / "first-teacher", teacher, rms_norm_eps=0.01)
    assert "differ in normalization_layer_epsilon" in run("parts", steps=4, status=2).log
    shutil.rmtree(teacher)
    (tmp_path / "first-teacher").rename(teacher)
    second = run("parts", steps=4)
    assert "Restored from checkpoint step 2" in second.log
    assert ("reading past 2 batches" in second.log) == (data == "hf")
    assert_hooked(second, *ITEMS)
    assert same_steps(second, whole)
    assert_exports_trained_weights(second, tmp_path / "elsewhere", tmp_path / "out")
    if data == "grain":
        # Offline distillation loads no teacher, and its steps still know which one the run had.
        assert run("parts", steps=6, **offline_data(tmp_path)).steps[-1] == 6
        edited(teacher.rename(tmp_path / "first-teacher"), teacher, one_value_changed)
        assert "the teacher is not" in run("parts", steps=8, status=2).log


@pytest.mark.full
def test_an_adapter_moves_between_our_manager_and_tunixs(tiny, grain, tmp_path):
    flags = grain | FLOAT32 | dict(use_sft=False, load_parameters_path=tiny("qwen3"), scan_layers=False)
    flags |= {"lora.enable_lora": True, "lora.lora_rank": 2, "lora.lora_alpha": 4}
    whole = launched.run(SFT, tmp_path / "whole", steps=4, **flags)
    run = functools.partial(launched.run, SFT, tmp_path / "parts", **flags)
    hooked = dict(async_checkpointing_timeout_secs=600, scan_layers=None)
    parts = [run(steps=1), run(steps=3, **hooked)]
    assert_mentions(run(steps=4, status=2, **hooked | {"lora.lora_alpha": 8}).log, "alpha is 4.0")
    assert cli.convert(parts[1].checkpoints, tmp_path / "peft", "--to", "peft")
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["lora_alpha"] == 4
    parts.append(run(steps=4))
    assert not any("reading past" in part.log for part in parts)
    assert parts[0].losses | parts[1].losses | parts[2].losses == whole.losses


def test_tunixs_manager_keeps_as_many_steps_as_were_asked_for(tiny, grain, tmp_path):
    flags = grain | FLOAT32 | dict(use_sft=False, load_parameters_path=tiny("qwen3"), checkpoint_period=1)
    flags |= dict(max_num_checkpoints_to_keep=9, checkpoint_todelete_subdir="bin")
    done = launched.run(SFT, tmp_path, steps=5, **flags)
    assert_hooked(done, *ITEMS)
    assert done.steps == [1, 2, 3, 4, 5]
    assert "checkpoint_todelete_subdir=bin has no effect" in done.log


def test_rl_is_passed_on_to_maxtext(tmp_path):
    """Its first import that is not installed here is the sampler's."""
    with pytest.raises(ChildProcessError, match=r"(?s)train_rl\.py.*ModuleNotFoundError"):
        launched.run(RL, tmp_path)


@pytest.mark.full
def test_rl_makes_its_models_from_hugging_face_and_its_steps_export(tmp_path):
    """These are the calls of train_rl that concern checkpoints. The rest of it needs vLLM."""
    base = stock_transformers.make_model(tmp_path / "hf", SCALED)

    @forked
    def start(**flags):
        launched.prepare(ours=True)
        patch_maxtext(_entry.of(RL))
        flags |= stock_maxtext.LOCAL | FLOAT32 | dict(max_target_length=64, chips_per_vm=1, run_name="run")
        flags |= dict(load_parameters_path=base, base_output_directory=tmp_path)
        file = f"{maxtext.__path__[0]}/configs/post_train/rl.yml"
        words = [f"{key}={value}" for key, value in flags.items() if key in types.RLConfig.model_fields]
        made = model_creation_utils.setup_configs_and_devices([RL, file, *words], config_class=types.RLConfig)
        reference, _, actor, *_ = model_creation_utils.create_models_and_meshes(*made)
        manager = checkpoint_manager.CheckpointManager(f"{made[0].checkpoint_dir}/actor")
        manager.save(1, actor, force=True)
        manager.close()
        return logits_of(reference.base)

    np.testing.assert_allclose(start(), stock_transformers.logits(base, IDS.tolist()), rtol=0, atol=1e-3)
    cli.convert(tmp_path / "run/checkpoints/actor", tmp_path / "out", "--dtype", "bfloat16")
    assert_same_weights(base, tmp_path / "out")
    with pytest.raises(ChildProcessError, match="rope_max_timescale was"):
        start(rope_max_timescale=999)
