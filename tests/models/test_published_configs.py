"""Families as people publish them, and configs that say one thing twice or ask too much of MaxText."""

import numpy as np
import pytest

from support import cli, named_class, stock_transformers
from support.families import TOKENS, cycle
from support.launcher_models import MISTRAL_SMALL, by_kind, changed, ministral, ministral3, olmo3, yarn
from support.weights import assert_same_weights, edited, read_config, read_weights, write_model, write_weights

SMALL = MISTRAL_SMALL["text_config"]


def mistral3(text, **fields):
    return MISTRAL_SMALL | dict(text_config=text) | fields


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def assert_computes(checkpoint, logits, folder):
    write_weights(folder / "reference.safetensors", dict(input_ids=np.array(TOKENS), logits=logits))
    cli.run("verify", checkpoint, "--logits", folder / "reference.safetensors")


@pytest.mark.parametrize(
    ("config", "stated"),
    [
        (mistral3(without(SMALL, "tie_word_embeddings"), tie_word_embeddings=False), None),
        (mistral3(SMALL, tie_word_embeddings=False), True),
        (mistral3(without(SMALL, "tie_word_embeddings")), None),
        (mistral3(ministral3() | dict(tie_word_embeddings=True)), None),
        (mistral3(without(ministral3(), "sliding_window", "rms_norm_eps"), tie_word_embeddings=False), None),
    ],
    ids=["small", "small-saved-again", "tied-by-default", "ministral3-tied", "ministral3-defaults"],
)
def test_mistral_3_converts_without_its_tower_and_comes_back_with_it_or_as_the_text_model(
    tmp_path, config, stated
):
    """`stated` is the outer tie_word_embeddings of the files. Published ones have a head and say nothing."""
    made = named_class.make_model(tmp_path / "made", config)
    config = without(config, "tie_word_embeddings") | (dict(tie_word_embeddings=stated) if stated else {})
    model = write_model(tmp_path / "hf", config, read_weights(made))
    expected = named_class.logits(model, TOKENS)

    left_out = {each["name"] for each in cli.convert(model, tmp_path / "maxtext")["left_out"]}
    assert left_out == {name for name in read_weights(model) if not name.startswith("language_model.")}
    assert_computes(tmp_path / "maxtext", expected, tmp_path)
    cli.convert(tmp_path / "maxtext", tmp_path / "whole")
    np.testing.assert_array_equal(named_class.logits(tmp_path / "whole", TOKENS), expected)
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--text-only")
    assert read_config(tmp_path / "back")["model_type"] == config["text_config"]["model_type"]
    np.testing.assert_allclose(named_class.logits(tmp_path / "back", TOKENS), expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def alternating(tmp_path_factory):
    """A Ministral, and its logits."""
    model = stock_transformers.make_model(tmp_path_factory.mktemp("ministral") / "hf", ministral())
    return model, stock_transformers.logits(model, TOKENS)


@pytest.mark.parametrize(
    "config",
    [
        ministral(),
        ministral("mistral"),
        without(ministral("mistral", interleaved_sliding_window=[None, 7, 7, 7]), "layer_types"),
        without(
            ministral("mistral", interleaved_sliding_window=[None, 7, 7, 7]), "layer_types", "sliding_window"
        ),
    ],
    ids=["ministral", "layer_types", "interleaved", "interleaved-alone"],
)
def test_ministral_is_one_model_in_each_spelling_and_transformers_loads_its_export(
    alternating, tmp_path, config
):
    original, expected = alternating
    model = write_model(tmp_path / "hf", config, read_weights(original))
    args = cli.convert(model, tmp_path / "maxtext")["maxtext_args"]
    assert {"sliding_window_size=7", "tensorferry.sliding_layers=[0,1,1,1,0,1]"} <= set(args)
    assert_computes(tmp_path / "maxtext", expected, tmp_path)
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    np.testing.assert_array_equal(stock_transformers.logits(tmp_path / "back", TOKENS), expected)


def test_kimi_k2_is_deepseek_v3_under_its_own_name(tmp_path):
    rope = yarn(32.0, 64, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
    config = changed("deepseek3", n_group=1, topk_group=1, rope_theta=5e4, rope_scaling=rope)
    twin = stock_transformers.make_model(tmp_path / "twin", config)
    model = edited(twin, tmp_path / "hf", model_type="kimi_k2")
    report = cli.convert(model, tmp_path / "maxtext")
    assert_computes(tmp_path / "maxtext", stock_transformers.logits(twin, TOKENS), tmp_path)
    assert (
        report["maxtext_args"]
        == cli.convert(twin, tmp_path / "maxtext", "--overwrite", "--dry-run")["maxtext_args"]
    )
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert read_config(tmp_path / "back") == read_config(model)
    assert_same_weights(tmp_path / "back", model)


def respelled(tiny, family, folder, **fields):
    return write_model(folder / "hf", changed(family, **fields), read_weights(tiny(family)))


PLAIN = dict(rope_type="default", rope_theta=1e6)
YARN = yarn(4.0, 64)


@pytest.mark.parametrize(
    ("family", "fields", "names"),
    [
        ("llama2", dict(rope_parameters=PLAIN, rope_scaling=YARN), "rope_parameters rope_scaling"),
        ("qwen3", dict(rope_parameters=yarn(2.0, 64), rope_scaling=YARN), "rope_parameters rope_scaling"),
        ("qwen3", dict(rope_parameters=PLAIN, rope_theta=1e4), "rope_theta rope_parameters"),
        ("qwen3", dict(rope_scaling=YARN | dict(rope_theta=1e4)), "rope_theta rope_scaling"),
        ("qwen3", dict(rope_scaling=YARN | dict(type="linear")), "linear yarn"),
        (
            "qwen3",
            dict(rope_scaling=YARN, original_max_position_embeddings=32),
            "original_max_position 32 64",
        ),
        ("qwen3", dict(layer_types=cycle(3, 2)), "layer_types use_sliding_window"),
        ("qwen3-moe", dict(num_local_experts=8), "num_experts num_local_experts"),
        ("deepseek3", dict(num_local_experts=3), "n_routed_experts num_local_experts"),
        ("glm5.1", dict(mlp_layer_types=["dense"] + 3 * ["sparse"]), "first_k_dense_replace mlp_layer_types"),
        ("gpt-oss", dict(experts_per_token=3), "experts_per_token num_experts_per_tok"),
        ("gemma3", dict(layer_types=cycle(14, 3)), "sliding_window_pattern layer_types"),
        ("gemma3", dict(rope_scaling=dict(type="linear", factor=8.0)), "rope_scaling rope_type"),
        ("gemma3", dict(rope_parameters=by_kind(PLAIN, PLAIN)), "rope_local_base_freq rope_parameters"),
        ("olmo3", dict(rope_parameters=YARN), "rope_parameters sliding_attention"),
        ("olmo3", dict(rope_parameters=None, rope_theta=1e4), "rope_theta rope_parameters"),
        ("qwen3.5-moe", dict(full_attention_interval=2), "full_attention_interval layer_types"),
        ("qwen3.5-moe", dict(partial_rotary_factor=0.5), "partial_rotary_factor rope_parameters"),
        ("mistral", dict(interleaved_sliding_window=5, sliding_window=7), "interleaved_sliding_window 5 7"),
        (
            "mistral",
            dict(interleaved_sliding_window=[None, 7], layer_types=cycle(3, 2)),
            "interleaved layer_types",
        ),
        ("mistral", dict(model_type="ministral3", sliding_window=7, layer_types=cycle(3, 2)), "layer_types"),
    ],
)
def test_two_spellings_that_conflict_are_refused_by_name(tiny, tmp_path, family, fields, names):
    message = cli.refusal(respelled(tiny, family, tmp_path, **fields), tmp_path / "output")
    assert all(word in message for word in ["ambiguous", *names.split()]), message


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3", dict(rope_parameters=PLAIN)),
        ("qwen3", dict(rope_parameters=PLAIN, rope_scaling=YARN)),
        ("qwen3", dict(rope_parameters=PLAIN | YARN, rope_scaling=YARN | dict(type="yarn"))),
        ("qwen3-moe", dict(num_local_experts=4)),
        ("gemma3", dict(layer_types=cycle(14, 6))),
    ],
)
def test_two_spellings_that_agree_give_the_logits_of_transformers(tiny, tmp_path, family, fields):
    model = respelled(tiny, family, tmp_path, **fields)
    cli.convert(model, tmp_path / "maxtext")
    assert_computes(tmp_path / "maxtext", stock_transformers.logits(model, TOKENS), tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "word"),
    [
        ("qwen3-next", dict(mlp_only_layers=[0]), "mlp_only_layers"),
        ("gemma4-e2b", dict(attention_k_eq_v=True), "attention_k_eq_v"),
        ("gemma4-e2b", dict(num_kv_shared_layers=6), "no global layer"),
        ("gemma4-e2b", dict(layer_types=cycle(10, 2), num_kv_shared_layers=0), "fifth or sixth"),
    ],
)
def test_layers_that_maxtext_lacks_are_refused(tiny, tmp_path, family, fields, word):
    assert word in cli.refusal(respelled(tiny, family, tmp_path, **fields), tmp_path / "output")


def test_transformers_gives_the_sliding_layers_of_olmo_3_a_base_of_their_own(tmp_path):
    """This is why a flat rope_theta other than 500,000 is ambiguous."""
    model = write_model(tmp_path / "hf", olmo3(rope_theta=1e4), {})
    read = stock_transformers.respelled_config(model)["rope_parameters"]
    assert (read["full_attention"]["rope_theta"], read["sliding_attention"]["rope_theta"]) == (1e4, 5e5)


@pytest.mark.parametrize(
    ("family", "fields", "word"),
    [
        ("llama2", dict(hidden_act="relu2"), "relu2"),
        ("llama2", dict(rope_scaling=dict(rope_type="longrope")), "longrope"),
        ("llama2", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama2", dict(layer_types=cycle(3, 2)), "layer_types"),
        ("mistral", dict(interleaved_sliding_window=[5, 7]), "several"),
        ("gemma3", dict(use_bidirectional_attention=True), "bidirectional"),
        ("deepseek2", dict(norm_topk_prob=True), "norm_topk_prob"),
        ("deepseek3", dict(scoring_func="softmax"), "softmax"),
        ("glm5.1", dict(indexer_rope_interleave=False), "indexer_rope_interleave"),
        ("llama4", dict(num_experts_per_tok=2), "one expert"),
        ("llama4", dict(no_rope_layers=[1, 0, 1, 1, 1, 1, 1, 0]), "no_rope_layers"),
        ("qwen3.5-moe", dict(hidden_act="relu"), "SiLU"),
    ],
)
def test_what_the_launcher_cannot_make_exact_stops_unless_it_is_allowed(tiny, tmp_path, family, fields, word):
    model = respelled(tiny, family, tmp_path, **fields)
    message = cli.refusal(model, tmp_path / "output")
    assert word in message
    assert "--allow inexact" in message
    (warning,) = cli.convert(model, tmp_path / "output", "--allow", "inexact")["warnings"]
    assert word in warning


def test_no_built_in_recipe_has_warnings():
    assert [
        file.name for file in (cli.ROOT / "recipes").rglob("*.yaml") if "\nwarnings:" in file.read_text()
    ] == []
