"""Runs of models that have prediction layers, shared indexers or several streams."""

import functools

import numpy as np
import pytest

from support import cli, named_class, stock_maxtext
from support.conditions import full
from support.families import TOKENS
from support.launched import TRAIN, flags_of, run
from support.logits import assert_close
from support.stream_models import CONFIGS, make_model
from support.weights import read_config, read_weights

# Each kind of layer is compiled on its own, which takes most of a run's time.
SHALLOW = CONFIGS | dict(deepseek4=CONFIGS["deepseek4"] | dict(num_hidden_layers=1, compress_ratios=[0, 0]))
SHALLOW["hy4"] = CONFIGS["hy4"] | dict(num_hidden_layers=2, indexer_types=["full", "full"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: make_model(tmp_path_factory.mktemp(family), SHALLOW[family]))


@pytest.mark.full
@pytest.mark.parametrize("predictions", [0, 1])
@pytest.mark.parametrize("family", ["deepseek3", "glm5.2"])
def test_a_run_loads_the_prediction_layers_that_it_asks_for(models, tmp_path, family, predictions):
    converted = flags_of(cli.convert(models(family), tmp_path / "maxtext"))
    flags = dict(mtp_num_layers=predictions, steps=2, checkpoint_period=1)
    stock = run(TRAIN, tmp_path / "stock", ours=False, **converted | flags)
    assert run(TRAIN, tmp_path / "converted", **converted | flags).losses == stock.losses
    ours = run(TRAIN, tmp_path / "direct", load_parameters_path=models(family), **flags)
    assert ours.losses == stock.losses

    cli.convert(ours.checkpoints, tmp_path / "back")
    back, source = read_weights(tmp_path / "back"), read_weights(models(family))
    name = f"model.layers.{CONFIGS[family]['num_hidden_layers']}.eh_proj.weight"
    assert read_config(tmp_path / "back")["num_nextn_predict_layers"] == (name in back)
    if predictions:
        assert back.keys() == source.keys()
        assert not np.array_equal(back[name], source[name])


@pytest.mark.parametrize("family", [full("deepseek4"), full("hy4")])
def test_transformers_computes_the_model_that_a_run_trained(models, tmp_path, family):
    flags = dict(mtp_num_layers=CONFIGS[family]["num_nextn_predict_layers"], steps=3)
    ours = run(TRAIN, tmp_path, load_parameters_path=models(family), **flags)
    cli.convert(ours.checkpoints, tmp_path / "back", "--dtype", "float32")
    assert read_weights(tmp_path / "back").keys() == read_weights(models(family)).keys()
    args = cli.convert(ours.checkpoints, tmp_path / "weights", "--params-only")["maxtext_args"]
    exported = named_class.logits(tmp_path / "back", TOKENS)
    assert_close(stock_maxtext.logits(args, TOKENS), exported)
    assert np.abs(exported - named_class.logits(models(family), TOKENS)).max() > 0.1
