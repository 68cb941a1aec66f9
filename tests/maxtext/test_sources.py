"""What a new run starts from, and the sources that must stop it before its first step."""

import sys
import types

import jax
import pytest

from support import cli, rewrite
from support.conditions import assert_mentions
from support.launched import TRAIN, flags_of, run, sized
from support.weights import nest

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


def add_conversions():
    def whole(tensors):
        assert all(isinstance(tensor, jax.Array) for tensor in tensors.values())
        return nest({name: tensor for name, tensor in tensors.items() if not name.startswith("nnx_aux")})

    def weights(tensors):
        return dict(params=whole(tensors)["params"])

    sys.modules["conversions"] = types.SimpleNamespace(whole=whole, weights=weights)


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


def test_a_full_state_goes_on_and_the_data_starts_anew(reference, flags, item, flat, tmp_path):
    stock = reference(load_full_state_path=item, **flags)
    assert list(stock.losses) == [3, 4, 5]
    assert run(TRAIN, tmp_path / "orbax", steps=6, load_full_state_path=item, **flags).losses == stock.losses
    flags |= flat | dict(checkpoint_conversion_fn="conversions.whole", before=add_conversions)
    first, second = (run(TRAIN, tmp_path / "flat", steps=steps, **flags) for steps in (4, 6))
    assert first.losses | second.losses == stock.losses


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "scanned"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("llama3.1", "unscanned"), ("gemma3", "scanned"), ("deepseek3", "scanned")]
        ),
    ],
)
def test_a_hugging_face_folder_trains_as_its_conversion_does(tiny, reference, tmp_path, family, layout):
    converted = flags_of(cli.convert(tiny(family), tmp_path / "converted", "--layout", layout))
    stock = reference(**converted | NO_SAVES)
    assert stock.losses[5] < stock.losses[0]
    folder = dict(load_parameters_path=tiny(family))
    ways = dict(
        sized=converted | folder,
        dynamic=converted | folder | dict(source_checkpoint_layout="safetensors_dynamic"),
        bare=folder | dict(scan_layers=layout == "scanned", override_model_config=None),
    )
    for name, way in ways.items():
        assert run(TRAIN, tmp_path / name, steps=6, **way | NO_SAVES).losses == stock.losses, name


def stopped(folder, **flags):
    """The error of a run that must take no step and save none."""
    failed = run(TRAIN, folder, steps=6, status=2, **flags)
    assert failed.losses == {}
    assert not list(failed.checkpoints.glob("*"))
    assert "Traceback" not in failed.log
    return failed.log[failed.log.index("error: ") :]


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
