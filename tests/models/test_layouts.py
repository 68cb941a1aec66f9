"""Layer layouts and wrappings: the same weights, however they are stored."""

import random

import numpy as np
import pytest

from support import cli, stock_maxtext, stock_transformers
from support.families import FAMILIES, layouts_of
from support.rewrite import WEIGHTS, imported, leaves, save, weight_digests, wrapped
from support.weights import assert_same_weights, digests

ONE_OF_EACH_SCHEME = ["llama2", "deepseek3", "gemma3", "gemma2", "gemma4-moe", "qwen3.5-moe"]


def relaid(source, destination, layout, *flags):
    return cli.convert(source, destination, "--to", "maxtext", "--layout", layout, *flags)


@pytest.fixture(scope="module")
def llama(tiny, tmp_path_factory):
    return leaves(imported(tiny("llama2"), tmp_path_factory.mktemp("llama") / "maxtext"))


@pytest.mark.parametrize("item", ["items", "default", "params", "model_params", "state"])
def test_any_item_name_is_found(tiny, llama, tmp_path, item):
    save(tmp_path / "run/7" / item, llama)
    cli.convert(tmp_path / "run", tmp_path / "hf", "--config", tiny("llama2"))
    assert_same_weights(tmp_path / "hf", tiny("llama2"))


@pytest.mark.parametrize(
    ("root", "tail"), [(WEIGHTS, ""), ("params/", ""), ("", "/value"), ("base/", "/value")]
)
def test_any_wrapping_is_found_and_bookkeeping_is_listed(tiny, llama, tmp_path, root, tail):
    counter = "decoder/layers/self_attention/rngs/dropout/count"
    save(tmp_path / "item", llama | {WEIGHTS + counter: np.zeros(3, np.uint32)}, wrapped(root, tail))
    report = cli.convert(tmp_path / "item", tmp_path / "hf", "--config", tiny("llama2"))
    assert_same_weights(tmp_path / "hf", tiny("llama2"))
    assert report["left_out"] == [dict(name=root + counter + tail, reason="RNG state")]


def test_each_layer_of_gemma3_lands_at_its_own_index(tiny, tmp_path):
    unscanned = leaves(imported(tiny("gemma3"), tmp_path / "direct", "unscanned"))
    relaid(save(tmp_path / "bare", unscanned), tmp_path / "scanned", "scanned")
    scanned = leaves(tmp_path / "scanned/0/items")
    first = WEIGHTS + "decoder/layers_0/"
    for module in (name.removeprefix(first) for name in unscanned if name.startswith(first)):
        for layer in range(14):
            place = "layers" if layer < 12 else "layers_remainder"
            found = scanned[f"{WEIGHTS}decoder/{place}/layers_{layer % 6}/{module}"]
            found = found[:, layer // 6] if layer < 12 else found
            assert digests({"": found}) == digests(
                {"": unscanned[f"{WEIGHTS}decoder/layers_{layer}/{module}"]}
            )
    relaid(tmp_path / "scanned", tmp_path / "back", "unscanned")
    assert weight_digests(tmp_path / "back") == weight_digests(tmp_path / "direct")


@pytest.mark.parametrize("family", [family for family in FAMILIES if len(layouts_of(family)) == 2])
def test_a_change_of_layout_needs_no_config_and_equals_a_direct_import(tiny, tmp_path, family):
    direct = {
        layout: imported(tiny(family), tmp_path / layout, layout) for layout in ("scanned", "unscanned")
    }
    for source, target in (("scanned", "unscanned"), ("unscanned", "scanned")):
        bare = tmp_path / f"{source}.safetensors"
        cli.convert(direct[source], bare, "--to", "safetensors")
        relaid(bare, tmp_path / f"to-{target}", target)
        assert weight_digests(tmp_path / f"to-{target}") == weight_digests(direct[target])


@pytest.mark.parametrize(("family", "flags"), [("gemma4-e2b", []), ("qwen3-vl", ["--multimodal"])])
def test_a_model_that_maxtext_cannot_scan_is_unscanned(tiny, tmp_path, family, flags):
    args = cli.convert(tiny(family), tmp_path / "maxtext", *flags)["maxtext_args"]
    assert [arg for arg in args if arg.startswith("scan_layers")] == ["scan_layers=false"]
    for source in (tiny(family), tmp_path / "maxtext"):
        message = cli.refusal(source, tmp_path / "scanned", "--to", "maxtext", "--layout", "scanned", *flags)
        assert "--layout unscanned" in message


@pytest.mark.parametrize("root", ["", "opt_state/mu/"])
def test_an_adapter_or_its_moments_need_a_config_to_be_scanned(tiny, tmp_path, root):
    factors = np.arange(8 * 6 * 2, dtype=np.float32).reshape(8, 6, 2)
    name = root + "decoder/{}/mlp/wo/kernel_lora_a/value"
    adapter = save(tmp_path / "adapter", {name.format(f"layers_{i}"): factors[i] for i in range(8)})
    flags = ("--to", "orbax", "--layout", "scanned")
    assert "--config" in cli.refusal(adapter, tmp_path / "scanned", *flags)
    report = cli.convert(adapter, tmp_path / "scanned", *flags, "--config", tiny("olmo3"))
    wanted = {name.format(f"layers/layers_{k}"): factors[k::4].transpose(1, 0, 2) for k in range(4)}
    assert digests(leaves(report["destination"])) == digests(wanted)


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_layouts_and_formats_returns_the_same_bytes(tiny, tmp_path, seed):
    rng = random.Random(seed)
    model = source = tiny(ONE_OF_EACH_SCHEME[seed % len(ONE_OF_EACH_SCHEME)])
    targets = ["maxtext", *rng.choices(["maxtext", "orbax", "safetensors"], k=4), "hf"]
    for link, target in enumerate(targets):
        flags = ["--to", target, "--threads", rng.randint(1, 5), "--memory", rng.choice(["64MiB", "1GiB"])]
        if target != "hf":
            flags += ["--layout", rng.choice(["scanned", "unscanned"])]
        if target in ("maxtext", "orbax"):
            flags += ["--zarr", rng.choice([2, 3]), "--compress", rng.choice(["none", "zstd"])]
            flags += rng.choice([[], ["--no-ocdbt"]])
        cli.convert(source, tmp_path / str(link), *flags)
        source = tmp_path / str(link)
    assert_same_weights(source, model)


# float32 throughout, so that the two layouts give the same losses to many digits.
TRAINING = stock_maxtext.FLOAT32 | dict(
    learning_rate=1e-2, learning_rate_schedule_steps=10, checkpoint_period=2
)


@pytest.fixture(scope="module", params=["unscanned", pytest.param("scanned", marks=pytest.mark.full)])
def layouts(request):
    """The layout that a run has, and the other one."""
    return request.param, "scanned" if request.param == "unscanned" else "unscanned"


@pytest.fixture(scope="module")
def training_run(tiny, tmp_path_factory, layouts):
    """Five steps of stock MaxText on a DeepSeek, whose router bias is a variable of its own."""
    folder = tmp_path_factory.mktemp("training")
    model = tiny("deepseek3", num_hidden_layers=3, first_k_dense_replace=1)
    args = cli.convert(model, folder / "start", "--layout", layouts[0])["maxtext_args"]
    return model, args, folder / "run/checkpoints", stock_maxtext.train(args, folder, steps=5, **TRAINING)


@pytest.mark.full
def test_maxtext_trains_and_decodes_from_params_only(training_run, layouts, tmp_path):
    model, _, checkpoints, losses = training_run
    flags = ("--step", 2, "--params-only", "--config", model)
    report = relaid(checkpoints, tmp_path / "weights", layouts[1], *flags)
    assert {leaf["reason"] for leaf in report["left_out"]} >= {"optimizer state", "RNG state"}
    assert {name.split("/")[0] for name in cli.digests(tmp_path / "weights")} == {"params", "step"}
    # Folder 2 is written after step 2, so its weights give the loss of step 3.
    assert stock_maxtext.train(report["maxtext_args"], tmp_path, **TRAINING) == pytest.approx(
        [losses[3]], abs=1e-4
    )
    ids = [list(range(3, 27))]
    cli.convert(checkpoints / "2", tmp_path / "hf", "--config", model)
    wanted = stock_transformers.logits(tmp_path / "hf", ids)
    np.testing.assert_allclose(stock_maxtext.logits(report["maxtext_args"], ids), wanted, atol=1e-3)


def test_a_training_state_resumes_in_the_other_layout(training_run, layouts, tmp_path):
    model, args, checkpoints, losses = training_run
    args = [arg for arg in args if not arg.startswith("load_parameters_path=")]
    cli.run("check", checkpoints, "--against", model)
    item = relaid(checkpoints / "2", tmp_path / "state", layouts[1])["destination"]
    flags = TRAINING | dict(load_full_state_path=item, scan_layers=layouts[1] == "scanned")
    # The second loss depends on the moments and on the step count, as well as on the weights.
    assert stock_maxtext.train(args, tmp_path, steps=5, **flags) == pytest.approx(losses[3:], abs=1e-4)
    relaid(item, tmp_path / "back", layouts[0])
    assert cli.digests(tmp_path / "back") == cli.digests(checkpoints / "2")


@pytest.mark.parametrize("flags", [["--params-only"], ["--layout", "unscanned"], ["--compress", "zstd"]])
def test_a_flag_that_only_maxtext_has_implies_it(llama, tmp_path, flags):
    state = save(tmp_path / "run/7/items", llama | {"opt_state/0/count": np.array(7)})
    report = cli.convert(state, tmp_path / "implied", *flags)
    assert report["to"] == "maxtext"
    assert any("arguments lack" in note for note in report["notes"])
    assert cli.digests(tmp_path / "implied") == cli.imported(
        state, tmp_path / "told", "--to", "maxtext", *flags
    )


def test_only_a_misfit_suggests_that_the_model_has_another_size(llama, tmp_path):
    flags = (tmp_path / "hf", "--model", "llama2-7b")
    assert "add --config" in cli.refusal(save(tmp_path / "small", llama), *flags)
    factor = {WEIGHTS + "decoder/layers/mlp/wo/kernel_lora_a": np.ones((4, 3, 2))}
    message = cli.refusal(save(tmp_path / "adapted", llama | factor), *flags)
    assert "LoRA" in message
    assert "add --config" not in message


def test_the_config_may_come_from_the_checkpoint_that_a_run_started_from(tiny, llama, tmp_path):
    cli.convert(tiny("llama2"), tmp_path / "start")
    cli.convert(save(tmp_path / "run/7/items", llama), tmp_path / "hf", "--config", tmp_path / "start")
    assert_same_weights(tmp_path / "hf", tiny("llama2"))
    assert (tmp_path / "hf/config.json").read_bytes() == (tiny("llama2") / "config.json").read_bytes()
