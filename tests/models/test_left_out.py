"""On import every tensor is used, listed as left out, or named in an error."""

import numpy as np
import pytest

from support import cli, stock_maxtext, stock_transformers
from support.families import TOKENS
from support.weights import BF16, edited, read_weights

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        pytest.param(lambda weights: weights.pop(UP), [UP, "80, 48"], id="missing"),
        pytest.param(lambda weights: weights.update(stowaway=weights[UP]), ["stowaway"], id="surplus"),
        pytest.param(
            lambda weights: weights.update({UP: weights[UP].T}), [UP, "48, 80", "80, 48"], id="misshapen"
        ),
    ],
)
def test_a_wrong_tensor_is_named_before_anything_is_written(tiny, tmp_path, change, words):
    model = edited(tiny("qwen3"), tmp_path / "hf", change)
    for flags in ([], ["--dry-run"]):
        message = cli.refusal(model, tmp_path / "output", *flags)
        assert all(word in message for word in words), message


@pytest.mark.parametrize("layers", [2, 4])
def test_a_config_with_another_count_of_layers_is_an_error(tiny, tmp_path, layers):
    message = cli.refusal(
        edited(tiny("qwen3"), tmp_path / "hf", num_hidden_layers=layers), tmp_path / "output"
    )
    assert f"layers.{max(layers, 3) - 1}" in message


@pytest.mark.parametrize("family", ["qwen3-moe", "mixtral", "deepseek2"])
def test_fused_and_separate_experts_give_the_same_tensors(tiny, tmp_path, family):
    separate = tiny(family)
    fused = stock_transformers.save_fused(separate, tmp_path / "fused")
    assert len(read_weights(separate)) > len(read_weights(fused))
    from_fused = cli.imported(fused, tmp_path / "from-fused")
    assert from_fused == cli.imported(separate, tmp_path / "from-separate")


def test_a_missing_expert_is_an_error(tiny, tmp_path):
    def drop(weights):
        for part in ("gate", "up", "down"):
            del weights[f"model.layers.1.mlp.experts.2.{part}_proj.weight"]

    assert "experts.2" in cli.refusal(edited(tiny("qwen3-moe"), tmp_path / "hf", drop), tmp_path / "output")


def test_a_model_without_a_head_must_be_marked_tied(tiny, tmp_path):
    def behead(weights):
        del weights["lm_head.weight"]

    untied = edited(tiny("llama2"), tmp_path / "untied", behead)
    assert "lm_head.weight" in cli.refusal(untied, tmp_path / "output")

    tied = edited(tiny("llama2"), tmp_path / "tied", behead, tie_word_embeddings=True)
    logits = stock_maxtext.logits(cli.convert(tied, tmp_path / "output")["maxtext_args"], TOKENS)
    np.testing.assert_allclose(logits, stock_transformers.logits(tied, TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama2", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("deepseek3", "model.layers.5.eh_proj.weight"),
        ("glm5.1", "model.layers.4.eh_proj.weight"),
        ("gemma4", "model.vision_tower.std_scale"),
        ("llama4", "vision_model.class_embedding"),
        ("qwen3.5-moe", "model.visual.pos_embed.weight"),
        ("qwen3.5-moe", "model.language_model.visual.pos_embed.weight"),
        ("qwen3.5-moe", "mtp.fc.weight"),
    ],
)
def test_what_maxtext_has_no_place_for_is_listed(tiny, tmp_path, family, name):
    model = edited(tiny(family), tmp_path / "hf", lambda w: w.update({name: np.ones(4, BF16)}))
    (left_out,) = cli.convert(model, tmp_path / "output")["left_out"]
    assert left_out["name"] == name
    assert left_out["reason"]
    assert cli.digests(tmp_path / "output") == cli.imported(tiny(family), tmp_path / "plain")


def test_gemma_4_s_unused_keys_and_values_are_listed(tiny, tmp_path):
    """Google's files have them in the layers that share those of an earlier layer."""
    attention = "model.language_model.layers.{}.self_attn.{}.weight"
    unused = {attention.format(i, part) for i in range(5, 10) for part in ("k_proj", "v_proj", "k_norm")}
    ones = dict.fromkeys(unused, np.ones(4, BF16))
    model = edited(tiny("gemma4-e2b"), tmp_path / "hf", lambda weights: weights.update(ones))
    assert {each["name"] for each in cli.convert(model, tmp_path / "output")["left_out"]} == unused
    assert cli.digests(tmp_path / "output") == cli.imported(tiny("gemma4-e2b"), tmp_path / "plain")


def test_gemma_3_s_tower_is_listed_unless_it_is_carried(tiny, tmp_path):
    model = tiny("gemma3-vision")
    tower = {name for name in read_weights(model) if not name.startswith("language_model.")}
    assert {each["name"] for each in cli.convert(model, tmp_path / "text")["left_out"]} == tower
    assert not any("vision" in name for name in cli.digests(tmp_path / "text"))
