"""Gemma 3 in the forms of the gemma library, against that library, Tunix, transformers and PEFT."""

import functools

import jax
import numpy as np
import pytest

import tensorferry
from support import cli, stock_gemma, stock_peft, stock_transformers, stock_tunix
from support.families import TOKENS
from support.forked import forked
from support.logits import assert_close
from support.weights import (
    BF16,
    assert_same_weights,
    digests,
    edited,
    flatten,
    nest,
    read_config,
    read_weights,
)

full = functools.partial(pytest.param, marks=pytest.mark.full)
MODELS = {
    "text": ("gemma3", dict(num_hidden_layers=8)),
    "qkv": ("gemma3", dict(num_hidden_layers=6, num_key_value_heads=6)),
    "vision": ("gemma3-vision", {}),
}


@pytest.fixture(scope="module")
def model(tiny):
    return lambda name: tiny(MODELS[name][0], **MODELS[name][1])


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """trained(name) is the folder of make_checkpoints' forms, and their logits."""

    @functools.cache
    def make(name, rank=None):
        folder = tmp_path_factory.mktemp(name)
        return folder, stock_gemma.make_checkpoints(model(name), folder, rank)

    return make


@pytest.mark.parametrize("name", ["vision", full("qkv")])
def test_an_export_of_each_form_gives_the_librarys_logits(name, model, trained, tmp_path):
    forms, expected = trained(name)
    flags = ("--config", model(name), *["--multimodal"] * (name == "vision"))
    for form in ("flat", "nested", "stacked", "kauldron", "anchored"):
        assert not cli.convert(forms / form, tmp_path / form, *flags)["warnings"]
        assert_same_weights(tmp_path / form, tmp_path / "flat")
        assert cli.report("diff", forms / form, forms / "flat")["equal"]
        assert cli.report("diff", tmp_path / "flat", forms / form)["equal"]
        assert cli.report("check", forms / form, "--against", model(name))["ok"]
    assert_close(stock_transformers.logits(tmp_path / "flat", TOKENS), expected)
    assert not cli.report("diff", forms / "flat", model(name), status=1)["equal"]


@pytest.mark.full
def test_the_tower_comes_back_unless_the_text_model_is_asked_for(model, trained, tmp_path):
    forms, expected = trained("vision")
    config = ("--config", model("vision"))
    cli.convert(forms / "flat", tmp_path / "whole", *config)
    cli.convert(forms / "flat", tmp_path / "asked", *config, "--multimodal")
    assert read_weights(tmp_path / "whole").keys() == read_weights(model("vision")).keys()
    assert_same_weights(tmp_path / "whole", tmp_path / "asked")
    assert cli.convert(forms / "flat", tmp_path / "hf", *config, "--text-only")["left_out"]
    assert read_config(tmp_path / "hf")["model_type"] == "gemma3_text"
    assert_close(stock_transformers.logits(tmp_path / "hf", TOKENS), expected)


@pytest.mark.parametrize("name", [full(name) for name in MODELS])
def test_the_library_and_tunix_load_an_import(name, model, tmp_path):
    flags = ("--to", "gemma", *["--multimodal"] * (name == "vision"))
    cli.convert(model(name), tmp_path / "gemma", *flags)
    assert_close(
        stock_gemma.logits(model(name), tmp_path / "gemma"), stock_transformers.logits(model(name), TOKENS)
    )
    ours, theirs = stock_tunix.arrays_from_gemma_checkpoint(model(name), tmp_path / "gemma")
    assert digests(ours) == digests(theirs)
    cli.convert(tmp_path / "gemma", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model(name))
    cli.convert(tmp_path / "gemma", tmp_path / "tunix", "--to", "tunix")
    assert cli.report("diff", tmp_path / "tunix", tmp_path / "gemma")["equal"]


def test_the_64_rows_that_only_hugging_face_has_are_left_out(model, tmp_path):
    def pad(weights):
        weights["model.embed_tokens.weight"] = np.resize(weights["model.embed_tokens.weight"], (262208, 42))

    padded = edited(model("text"), tmp_path / "padded", pad, vocab_size=262208)
    (left_out,) = cli.convert(padded, tmp_path / "gemma", "--to", "gemma")["left_out"]
    assert left_out["name"] == "model.embed_tokens.weight[262144:262208]"
    assert cli.report("diff", padded, tmp_path / "gemma")["equal"]
    cli.convert(tmp_path / "gemma", tmp_path / "back")
    assert read_config(tmp_path / "back")["vocab_size"] == 262144

    table = read_weights(padded)["model.embed_tokens.weight"]
    target = flatten(tensorferry.restore(tmp_path / "gemma"))
    modules = {}
    for name, array in target.items():
        module, _, last = name.rpartition("/")
        modules.setdefault(module, {})[last] = array
    for rows in (262144, 262208):
        modules["transformer/embedder"]["input_embedding"] = np.zeros((rows, 42), BF16)
        restored = tensorferry.restore(padded, modules)["transformer/embedder"]["input_embedding"]
        np.testing.assert_array_equal(restored, table[:rows])


def test_the_library_has_no_place_for_a_head(model, tmp_path):
    def add_head(weights):
        weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]

    untied = edited(model("text"), tmp_path / "untied", add_head, tie_word_embeddings=False)
    assert "no place for lm_head.weight" in cli.refusal(untied, tmp_path / "out", "--to", "gemma")


@pytest.mark.parametrize("name", [full("qkv"), full("vision")])
def test_the_librarys_own_lora_is_merged_and_exported(name, model, trained, tmp_path):
    forms, expected = trained(name, 3)
    flags = ("--config", model(name), *["--multimodal"] * (name == "vision"))
    assert cli.report("inspect", forms / "adapter")["adapter"]["alpha"] == 3
    cli.convert(forms / "kauldron", tmp_path / "merged", *flags)
    assert_close(stock_transformers.logits(tmp_path / "merged", TOKENS), expected)
    cli.convert(forms / "base", tmp_path / "base", *flags)
    for kind, base in dict(hf=tmp_path / "base", stacked=forms / "stacked").items():
        cli.convert(base, tmp_path / kind, "--adapter", forms / "adapter", "--to", "hf", *flags)
        assert cli.report("diff", tmp_path / kind, tmp_path / "merged", "--atol", "1e-6")["equal"]

    cli.convert(forms / "kauldron", tmp_path / "peft", "--to", "peft", "--config", model(name))
    assert_close(stock_peft.logits(tmp_path / "base", tmp_path / "peft", TOKENS), expected)


@pytest.mark.full
def test_the_towers_factors_are_merged_as_the_library_applies_them(model, trained, tmp_path):
    forms, _ = trained("vision", 3)
    cli.convert(
        forms / "nested", tmp_path / "merged", "--to", "gemma", "--config", model("vision"), "--multimodal"
    )
    with_factors, merged = image_features(model("vision"), forms / "nested", tmp_path / "merged")
    assert_close(merged, with_factors)


@forked
def image_features(folder, with_factors, merged):
    gm = stock_gemma.library()
    patches = np.random.default_rng(0).normal(size=(1, 1, 256, 12)).astype(np.float32)
    model = stock_gemma.model_for(folder)

    def encode(module):
        return module.embedder.encode_vision(module.vision_encoder(patches=patches, is_training=False))

    def features(path):
        return np.asarray(model.apply({"params": gm.ckpts.load_params(path)}, method=encode))

    from gemma.gm.nn import _lora

    adapt = functools.partial(_lora._replace_by_lora, rank=3, dtype=np.float32, verbose=False)
    with gm.peft.ModuleInterceptor(adapt):
        expected = features(with_factors)
    return expected, features(merged)


@pytest.mark.full
def test_the_library_loads_an_adapter_of_pefts(model, tmp_path):
    expected = stock_peft.make_adapter(model("text"), tmp_path / "peft", TOKENS)
    cli.convert(model("text"), tmp_path / "base", "--to", "gemma")
    cli.convert(tmp_path / "peft", tmp_path / "adapter", "--to", "gemma", "--config", model("text"))
    assert_close(stock_gemma.logits(model("text"), tmp_path / "base", tmp_path / "adapter", rank=8), expected)


@forked
def restored_logits(folder, source, rank=None):
    """Restores every form of the model's tree, which must agree, and runs one."""
    model = stock_gemma.model_for(folder, rank)
    target = stock_gemma.random_params(model)
    if rank:
        target = nest({name: leaf * (not name.endswith("lora/b")) for name, leaf in flatten(target).items()})
    params = tensorferry.restore(source, target)
    for form, tree in ({} if rank else stock_gemma.forms_of(target)).items():
        again = tensorferry.restore(source, {"params": tree})["params"]
        jax.tree.map(np.testing.assert_array_equal, again, stock_gemma.forms_of(params)[form])
    return stock_gemma.logits_of(model, params)


@pytest.mark.parametrize(("name", "rank"), [("text", 2), full("vision", None)])
def test_params_are_restored_from_a_hugging_face_folder(name, rank, model):
    assert_close(
        restored_logits(model(name), model(name), rank), stock_transformers.logits(model(name), TOKENS)
    )


@pytest.mark.full
@pytest.mark.parametrize(("form", "rank"), [("flat", 2), ("stacked", None)])
def test_params_are_restored_from_another_form_with_no_config(form, rank, model, trained):
    forms, expected = trained("vision")
    assert_close(restored_logits(model("vision"), forms / form, rank), expected)
