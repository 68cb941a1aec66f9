"""Which runs get our manager, which go through the hook, and which the launcher stops."""

import functools
import re
from pathlib import Path

import maxtext
import pytest
import yaml
from maxtext.common import checkpointing
from maxtext.configs import pyconfig, types
from maxtext.layers import attentions
from maxtext.utils import train_utils

from support import launched, stock_transformers
from support.conditions import assert_mentions, full
from support.forked import forked
from support.launched import TRAIN, run
from support.launcher_models import LLAMA3_2
from support.weights import edited
from tensorferry.maxtext import _converters, _entry, _plan
from tensorferry.maxtext._launch import patch_maxtext

BASE = yaml.safe_load((Path(maxtext.__file__).parent / "configs/base.yml").read_text())
GROUPS = (types.Checkpointing, types.OrbaxStorage, types.EmergencyCheckpointing)
CHECKPOINT_FLAGS = [
    name
    for name in BASE
    if re.search("checkpoint|ckpt|orbax", name) or any(name in group.model_fields for group in GROUPS)
]
LOCAL_TIER = dict(local_checkpoint_directory="/nowhere", local_checkpoint_period=1)
# Each flag has a value that is not its default, and the other flags that MaxText asks for with it.
FOR_OUR_MANAGER = dict(
    load_parameters_path="/nowhere",
    load_full_state_path="/nowhere",
    hf_lora_adapter_path="/nowhere",
    enable_checkpointing=False,
    save_checkpoint_on_start=False,
    save_checkpoint_on_completion=False,
    async_checkpointing=False,
    checkpoint_period=3,
    max_num_checkpoints_to_keep=2,
    enable_single_replica_ckpt_restoring=True,
    standalone_checkpointer_per_step_interval=1.0,
    standalone_checkpointer_drop_page_cache_before_restore=True,
    standalone_checkpointer_enable_restore_in_loop=False,
    standalone_checkpointer_start_from_checkpoint=True,
    force_unroll=True,
    checkpoint_storage_target_data_file_size_bytes=2**20,
    checkpoint_storage_use_ocdbt=False,
    checkpoint_storage_use_zarr3=False,
    checkpoint_storage_concurrent_gb=1,
    checkpoint_storage_device_host_concurrent_gb=1,
    enable_orbax_v1=True,
    checkpoint_conversion_fn="module.function",
    source_checkpoint_layout="safetensors",
    safetensors_dynamic_streaming=False,
    enable_autocheckpoint=True,
    save_quantized_params_path="/nowhere",
    moe_tc_routing_checkpoint="device",
    enable_emergency_checkpoint=(True, LOCAL_TIER),
    **LOCAL_TIER,
)
FOR_ORBAX = dict(
    async_checkpointing_timeout_secs=600,
    enable_continuous_checkpointing=True,
    checkpoint_todelete_subdir="bin",
    checkpoint_todelete_full_path="/nowhere",
    colocated_python_checkpointing=(True, dict(enable_single_controller=True)),
    checkpoint_is_quantized=(True, dict(quantization="int8", load_parameters_path="/nowhere")),
    enable_multi_tier_checkpointing=(
        True,
        LOCAL_TIER | dict(multi_tier_checkpointing_backup_interval_minutes=5, mtc_data_parallelism=1),
    ),
    multi_tier_checkpointing_backup_interval_minutes=5,
    multi_tier_checkpointing_backup_interval_steps=5,
    mtc_data_parallelism=1,
    lora_input_adapters_path="/nowhere",
    enable_checkpoint_cloud_logger=True,
    enable_single_controller=True,
    enable_diloco=True,
    grain_use_elastic_iterator=(
        True,
        dict(
            dataset_type="grain", grain_train_files="/nowhere", grain_file_type="arrayrecord", packing=False
        ),
    ),
    expansion_factor_real_data=(2, dict(dataset_type="grain", grain_train_files="/nowhere")),
)


@forked
def reasons_for_orbax(folder, cases):
    """Only makes configs, so none of the services that the flags name is called."""
    launched.prepare(ours=True)
    patch_maxtext(_entry.PRE_TRAINING)
    reasons = {}
    for flag, case in cases.items():
        value, others = case if isinstance(case, tuple) else (case, {})
        flags = dict(model_name="gpt3-52k", **others | {flag: value})
        config = pyconfig.initialize(["train", *launched.command_line(folder, **flags)])
        assert getattr(config, flag) == value, flag
        reasons[flag] = _plan.of(config).for_orbax
    return reasons


def test_every_checkpoint_flag_of_maxtext_has_a_case():
    assert set(CHECKPOINT_FLAGS) <= FOR_OUR_MANAGER.keys() | FOR_ORBAX.keys()


@pytest.mark.parametrize(
    "flags",
    [["enable_emergency_checkpoint", "mtc_data_parallelism"], full([*FOR_OUR_MANAGER, *FOR_ORBAX])],
    ids=["some", "all"],
)
def test_no_checkpoint_flag_is_refused_or_ignored(tmp_path, flags):
    reasons = reasons_for_orbax(tmp_path, {flag: (FOR_OUR_MANAGER | FOR_ORBAX)[flag] for flag in flags})
    for flag, reason in reasons.items():
        assert f"{flag}=" in reason if flag in FOR_ORBAX else not reason, (flag, reason)


def test_a_new_checkpoint_flag_goes_to_orbax_once_it_is_changed(tmp_path):
    class Later(types.MaxTextConfig):
        ckpt_mirrors: int = 1

    @forked
    def reasons():
        launched.prepare(ours=True)
        patch_maxtext(_entry.PRE_TRAINING)
        words = ["train", *launched.command_line(tmp_path, model_name="gpt3-52k")]
        return [_plan.of(pyconfig.initialize(words, Later, ckpt_mirrors=count)).for_orbax for count in (1, 0)]

    assert reasons() == ["", "ckpt_mirrors=0"]


def refusal(folder, entry=TRAIN, **options):
    failed = run(entry, folder, status=2, steps=2, **options)
    assert not failed.checkpoints.exists()
    return failed.log


def test_a_module_that_does_not_exist_is_named(tmp_path):
    assert_mentions(refusal(tmp_path, "maxtext.no.such"), "there is no module 'maxtext.no.such'")


def test_a_model_without_a_recipe_is_left_to_maxtexts_converter(tiny, tmp_path):
    model = edited(tiny("qwen3"), tmp_path / "hf", model_type="bailing_hybrid", architectures=None)
    words = [
        "model_name=ming-3.0-audio-tiny",
        f"base_output_directory={tmp_path}/out",
        f"--hf_model_path={model}",
    ]
    assert forked(_converters.run)(_converters.TO_MAXTEXT, words) is False
    assert not (tmp_path / "out").exists()


def with_new_parameter():
    def save_checkpoint(*args, mirror=None, stock=checkpointing.save_checkpoint, **keywords):
        return stock(*args, **keywords)

    checkpointing.save_checkpoint = save_checkpoint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(enable_continuous_checkpointing=True), "enable_continuous_checkpointing=True"),
        (dict(before=with_new_parameter), "checkpointing.save_checkpoint"),
    ],
    ids=["flag", "release"],
)
def test_lora_in_pre_training_stops_without_our_manager(tmp_path, options, cause):
    lora = {"lora.enable_lora": True, "lora.lora_rank": 2, "lora.lora_alpha": 4}
    assert_mentions(refusal(tmp_path, model_name="gpt3-52k", **lora | options), "would train nothing", cause)


def test_a_group_of_patches_that_does_not_fit_leaves_nothing_behind():
    @forked
    def is_stock():
        with_new_parameter()
        stock = checkpointing.latest_step, train_utils.create_checkpoint_manager
        patch_maxtext(_entry.PRE_TRAINING)
        return stock == (checkpointing.latest_step, train_utils.create_checkpoint_manager)

    assert is_stock()


@pytest.mark.parametrize(
    "change",
    [
        functools.partial(delattr, attentions.Attention, "init_rotary_embedding"),
        functools.partial(delattr, pyconfig, "_prepare_for_pydantic"),
    ],
    ids=["layer", "config"],
)
def test_a_model_stops_where_its_arithmetic_cannot_be_patched(tmp_path, change):
    model = stock_transformers.make_model(tmp_path / "hf", LLAMA3_2)
    log = refusal(tmp_path, before=change, load_parameters_path=model)
    assert_mentions(log, "this model needs tensorferry.rope", "maxtext==0.2.7")


@pytest.mark.full
def test_a_maxtext_whose_config_cannot_be_patched_runs_with_the_hook_alone(reference, tmp_path):
    def with_other_names():
        stock = pyconfig._prepare_for_pydantic
        pyconfig._prepare_for_pydantic = lambda keys, config_class: stock(keys, config_class)

    ours = run(TRAIN, tmp_path, steps=6, model_name="gpt3-52k", before=with_other_names)
    assert ours.losses == reference(model_name="gpt3-52k").losses
    launched.assert_hooked(ours, "items")
    assert "run.flags" not in (ours.checkpoints / "5/items/tensorferry.json").read_text()
