"""What a new run starts from, and the sources that must stop it before its first step."""

import functools
import json
import os
import shutil
import sys
import types

import jax
import pytest
import tokenizers

from support import cli, rewrite
from support.conditions import assert_mentions, full
from support.launched import TRAIN, flags_of, run, sized
from support.weights import edited, nest
from tensorferry.maxtext import _plan

LLAMA = sized("llama2-7b")
NO_SAVES = dict(save_checkpoint_on_start=False, save_checkpoint_on_completion=False, checkpoint_period=100)


@pytest.fixture
def flags(grain):
    return LLAMA | grain


@pytest.fixture
def item(reference, flags):
    """Stock's state after three steps."""
    return reference(**flags).checkpoints / "2/items"


@pytest.fixture
def flat(item, tmp_path):
    cli.convert(item, tmp_path / "state.safetensors")
    return dict(load_full_state_path=tmp_path / "state.safetensors", source_checkpoint_layout="safetensors")


@pytest.fixture(scope="module")
def imported(tiny, tmp_path_factory):
    """imported(family, layout) is the flags that load that model's conversion."""

    @functools.cache
    def flags(family, layout):
        return flags_of(cli.convert(tiny(family), tmp_path_factory.mktemp(family), "--layout", layout))

    return flags


def add_conversions():
    def whole(tensors):
        assert all(isinstance(tensor, jax.Array) for tensor in tensors.values())
        return nest({name: tensor for name, tensor in tensors.items() if not name.startswith("nnx_aux")})

    def weights(tensors):
        return dict(params=whole(tensors)["params"])

    sys.modules["conversions"] = types.SimpleNamespace(whole=whole, weights=weights)


@pytest.mark.full
def test_weights_alone_start_at_step_0_in_any_wrapping_and_format(reference, flags, item, flat, tmp_path):
    stock = reference(load_parameters_path=item, **flags)
    assert list(stock.losses) == list(range(6))
    cli.convert(item, tmp_path / "unscanned", "--layout", "unscanned", "--params-only")
    leaves = rewrite.leaves(tmp_path / "unscanned/0/items")
    rewrite.save(tmp_path / "rl", leaves, rewrite.wrapped("base/", "/value"))
    sources = dict(
        own=dict(load_parameters_path=item),
        other=dict(load_parameters_path=tmp_path / "rl"),
        flat=flat | dict(checkpoint_conversion_fn="conversions.weights"),
    )
    for name, source in sources.items():
        ours = run(TRAIN, tmp_path / name, steps=6, before=add_conversions, **flags | source)
        assert ours.losses == stock.losses, name


@pytest.mark.parametrize("stops", [(6,), full((4, 6))], ids=["at-once", "resumed"])
def test_a_full_state_goes_on_and_the_data_starts_anew(reference, flags, item, flat, tmp_path, stops):
    stock = reference(load_full_state_path=item, **flags)
    assert list(stock.losses) == [3, 4, 5]
    assert run(TRAIN, tmp_path / "orbax", steps=6, load_full_state_path=item, **flags).losses == stock.losses
    flags |= flat | dict(checkpoint_conversion_fn="conversions.whole", before=add_conversions)
    runs = [run(TRAIN, tmp_path / "flat", steps=steps, **flags) for steps in stops]
    assert runs[0].losses | runs[-1].losses == stock.losses


@pytest.mark.parametrize(
    ("family", "layout", "way"),
    [
        ("qwen3", "scanned", "bare"),
        full("qwen3", "scanned", "sized"),
        full("qwen3", "scanned", "dynamic"),
        full("llama3.1", "unscanned", "bare"),
        full("gemma3", "scanned", "sized"),
        full("deepseek3", "scanned", "dynamic"),
    ],
)
def test_a_hugging_face_folder_trains_as_its_conversion_does(
    tiny, imported, reference, tmp_path, family, layout, way
):
    converted = imported(family, layout)
    stock = reference(**converted | NO_SAVES)
    assert stock.losses[5] < stock.losses[0]
    folder = dict(load_parameters_path=tiny(family))
    ways = dict(
        sized=converted | folder,
        dynamic=converted | folder | dict(source_checkpoint_layout="safetensors_dynamic"),
        bare=folder | dict(scan_layers=layout == "scanned", override_model_config=None),
    )
    assert run(TRAIN, tmp_path, steps=6, **ways[way] | NO_SAVES).losses == stock.losses


@pytest.mark.full
def test_a_folder_that_stands_for_the_model_brings_its_tokenizer(tiny, grain, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "hf")
    words = tokenizers.models.WordLevel({"<unk>": 0, "<pad>": 1}, "<unk>")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "unk_token": "<unk>"}'
    )
    flags = grain | NO_SAVES | dict(tokenizer_type=None, tokenizer_path=None, override_model_config=None)
    ours = run(TRAIN, tmp_path, steps=1, load_parameters_path=folder, **flags)
    assert list(ours.losses) == [0]
    assert f"Loading HF tokenizer: {folder}" in ours.log
    assert "the run has" not in ours.log


@pytest.mark.full
def test_a_gated_model_loads_from_the_hub_and_a_given_flag_decides(tiny, imported, hub, tmp_path):
    hub.revisions["main"], hub.token = tiny("qwen3"), "secret"
    flags = imported("qwen3", "scanned")
    flags |= dict(load_parameters_path=hub.URL, hf_access_token="secret", rope_max_timescale=123)
    ours = run(TRAIN, tmp_path, steps=1, before=lambda: os.environ.pop("HF_HUB_OFFLINE"), **flags)
    assert list(ours.losses) == [0]
    assert json.loads((ours.checkpoints / "0/items/huggingface/config.json").read_text())["rope_theta"] == 123


@pytest.mark.full
def test_the_weights_come_from_the_commit_that_the_flags_came_from(tiny, imported, hub, tmp_path):
    hub.revisions["main"] = tiny("qwen3")
    first = hub.commit("main")
    pushed = edited(tiny("qwen3"), tmp_path / "pushed", lambda weights: weights[min(weights)].fill(1))

    is_configured = tmp_path / "is-configured"

    def answer(request, body):
        if is_configured.exists():
            hub.revisions["main"] = pushed
        return hub.answer(request, body)

    def before():
        os.environ.pop("HF_HUB_OFFLINE")
        add = _plan.add
        _plan.add = lambda *arguments: (add(*arguments), is_configured.touch())

    hub.api.answer = answer
    flags = imported("qwen3", "scanned") | dict(load_parameters_path=hub.URL)
    assert list(run(TRAIN, tmp_path, steps=1, before=before, **flags).losses) == [0]
    assert hub.revisions["main"] == pushed
    assert {request.path.split("/")[4] for request in hub.cdn.requests} == {first}


def stopped(folder, **flags):
    """The error of a run that must take no step and save none."""
    failed = run(TRAIN, folder, steps=6, status=2, **flags)
    assert failed.losses == {}
    assert not list(failed.checkpoints.glob("*"))
    assert "Traceback" not in failed.log
    return failed.log[failed.log.index("error: ") :]


@pytest.mark.full
def test_another_shape_stops_the_run(flags, item, tmp_path):
    error = stopped(tmp_path, load_parameters_path=item, **flags | dict(base_mlp_dim=40))
    assert_mentions(error, str(item), "mlp/wo/kernel", "[48, 32]", "[40, 32]")


def test_a_missing_weight_stops_the_run(flags, item, tmp_path):
    rewrite.save(tmp_path / "less", rewrite.leaves(item), lambda name: "decoder_norm" not in name and name)
    error = stopped(tmp_path, load_parameters_path=tmp_path / "less", **flags)
    assert_mentions(error, "decoder_norm/scale", "[32]")
    assert "partial=True" not in error


def test_surplus_layers_stop_the_run(flags, item, tmp_path):
    error = stopped(tmp_path, load_parameters_path=item, **flags | dict(base_num_decoder_layers=1))
    assert_mentions(error, "2 layers", "layers_1")


def test_a_safetensors_state_needs_its_function(flags, flat, tmp_path):
    assert_mentions(stopped(tmp_path, **flags | flat), "state.safetensors", "set checkpoint_conversion_fn")
    error = stopped(tmp_path, checkpoint_conversion_fn="no.such", **flags | flat)
    assert "checkpoint_conversion_fn=no.such cannot be imported" in error
