"""convert --vocab-size against NumPy and transformers, and tokenizers that are larger than their model."""

import json
import shutil

import numpy as np
import pytest
import tokenizers

import tensorferry
from support import cli, m3_models, rewrite, stock_transformers, stream_models
from support.conditions import assert_mentions
from support.families import TOKENS, carry_all, families
from support.weights import BF16, assert_same_weights, digests, edited, read_config, read_weights

TABLES = ("embed_tokens.weight", "lm_head.weight", "embed_tokens_per_layer.weight")


def resized(table, rows, dtype=None):
    mean = np.float64(table).mean(axis=0, keepdims=True)
    return np.concatenate([np.float64(table), np.repeat(mean, max(rows - len(table), 0), 0)])[:rows].astype(
        dtype or table.dtype
    )


def assert_resized(folder, model, rows):
    found, config = read_weights(folder), read_config(folder)
    assert config.get("text_config", config)["vocab_size"] == rows
    tables = {name: array for name, array in read_weights(model).items() if name.endswith(TABLES)}
    assert tables
    for name, table in tables.items():
        (own,) = (array for key, array in found.items() if key.split(".")[-2:] == name.split(".")[-2:])
        assert own[: len(table)].tobytes() == table[:rows].tobytes(), name
        # A mean exactly between two values may go to either, if MaxText has folded a scale into the table.
        exact, nearest = resized(table, rows, np.float64), resized(table, rows)
        np.testing.assert_array_equal(abs(np.float64(own) - exact), abs(np.float64(nearest) - exact), name)


def other_digests(folder):
    return digests({name: array for name, array in read_weights(folder).items() if not name.endswith(TABLES)})


@pytest.mark.parametrize("rows", [100, 131])
@pytest.mark.parametrize("family", families("llama3.1", "gemma2", "gemma4-e2b"))
def test_every_direction_gives_the_same_model(tiny, tmp_path, family, rows):
    model, size, tower = tiny(family), ("--vocab-size", rows), carry_all(family)
    cli.convert(model, tmp_path / "direct", "--to", "hf", *size)
    assert_resized(tmp_path / "direct", model, rows)
    before, after = (stock_transformers.logits(each, TOKENS) for each in (model, tmp_path / "direct"))
    assert after.shape[-1] == rows
    np.testing.assert_allclose(after[..., :100], before[..., :100], atol=1e-5)

    assert f"vocab_size={rows}" in cli.convert(model, tmp_path / "imported", *size, *tower)["maxtext_args"]
    cli.convert(model, tmp_path / "maxtext", *tower)
    assert (
        f"vocab_size={rows}"
        in cli.convert(tmp_path / "maxtext", tmp_path / "kept", "--to", "maxtext", *size, *tower)[
            "maxtext_args"
        ]
    )
    for source, flags in dict(imported=(), kept=(), maxtext=size).items():
        cli.convert(tmp_path / source, tmp_path / f"{source}-hf", *flags, *tower)
        assert_resized(tmp_path / f"{source}-hf", model, rows)
        assert other_digests(tmp_path / f"{source}-hf") == other_digests(tmp_path / "imported-hf")


def test_a_prediction_layer_s_copies_follow(tmp_path):
    model = stream_models.make_model(tmp_path / "hf", stream_models.CONFIGS["deepseek3"])
    cli.convert(model, tmp_path / "direct", "--to", "hf", "--vocab-size", 131)
    tables = [array for array in read_weights(tmp_path / "direct").values() if len(array) == 131]
    assert len(tables) == 4
    assert cli.convert(model, tmp_path / "imported", "--vocab-size", 131)["warnings"] == []
    cli.convert(model, tmp_path / "maxtext")
    for source, flags in dict(imported=(), maxtext=("--vocab-size", 131)).items():
        cli.convert(tmp_path / source, tmp_path / f"{source}-hf", *flags)
        assert_same_weights(tmp_path / f"{source}-hf", tmp_path / "direct")


@pytest.mark.parametrize(
    ("models", "name", "problem"),
    [
        (stream_models, "deepseek4", "tid2eid holds whole numbers"),
        (m3_models, "qwen3.8-flash-next", "another model"),
    ],
    ids=["deepseek4", "qwen3.8-flash-next"],
)
def test_a_model_that_hashes_its_tokens_cannot_grow(tmp_path, models, name, problem):
    model = models.make_model(tmp_path / "hf", models.CONFIGS[name])
    cli.convert(model, tmp_path / "maxtext")
    for source in (model, tmp_path / "maxtext"):
        for to in ("hf", "maxtext"):
            assert problem in cli.refusal(source, tmp_path / "out", "--to", to, "--vocab-size", 131)


def test_maxtext_s_padding_is_no_part_of_the_mean(tiny, tmp_path):
    model = tiny("gemma2")
    leaves = rewrite.leaves(rewrite.imported(model, tmp_path / "maxtext"))
    name = "params/params/token_embedder/embedding"
    leaves[name] = np.pad(leaves[name], ((0, 16), (0, 0)))
    padded = rewrite.save(tmp_path / "padded", leaves)
    report = tensorferry.convert(padded, tmp_path / "out", config=model, vocab_size=120)
    assert_resized(tmp_path / "out", model, 120)
    assert any("[112:128]" in leaf["name"] for leaf in report["left_out"])


def test_a_training_state_loses_its_optimizer_and_keeps_its_measured_ordering(tiny, tmp_path):
    model = tiny("llama3.1")
    leaves = rewrite.leaves(rewrite.imported(model, tmp_path / "maxtext"))
    moments = {
        name.replace("params/", "opt_state/mu/", 1): leaf for name, leaf in leaves.items() if name != "step"
    }
    state = rewrite.save(tmp_path / "state", leaves | moments)
    report = cli.convert(state, tmp_path / "grown", "--to", "maxtext", "--config", model, "--vocab-size", 128)
    assert {leaf["name"] for leaf in report["left_out"]} == set(moments)
    cli.convert(tmp_path / "grown", tmp_path / "out")
    cli.convert(model, tmp_path / "direct", "--to", "hf", "--vocab-size", 128)
    assert_same_weights(tmp_path / "out", tmp_path / "direct")


def test_a_stored_copy_of_the_embedding_follows_and_a_wider_dtype_is_not_rounded_first(tiny, tmp_path):
    model = edited(
        tiny("qwen3"), tmp_path / "hf", lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"]})
    )
    cli.convert(model, tmp_path / "out", "--to", "hf", "--vocab-size", 115, "--dtype", "float32")
    found, table = read_weights(tmp_path / "out"), read_weights(model)["lm_head.weight"]
    assert table.dtype == BF16
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert np.array_equal(found[name], resized(table, 115, np.float32))


def test_a_library_s_tree_is_resized_too(tiny, tmp_path):
    model = tiny("llama2")
    cli.convert(model, tmp_path / "tunix", "--to", "tunix")
    cli.convert(tmp_path / "tunix", tmp_path / "out", "--vocab-size", 117)
    assert_resized(tmp_path / "out", model, 117)


def test_sizes_that_make_no_model(tiny, tmp_path):
    model, out = tiny("qwen3"), tmp_path / "out"
    assert "--vocab-size" in cli.refusal(model, out, "--vocab-size", 0)
    assert "--vocab-size" in cli.refusal(model, out, "--vocab-size", 1 << 40)
    assert_mentions(cli.refusal(model, out, "--vocab-size", 2), "token 2", "eos_token_id")
    wrong = edited(model, tmp_path / "wrong", vocab_size=110)
    assert "not those of its config" in cli.refusal(wrong, out, "--vocab-size", 120)


def with_tokenizer(folder, ordinary, *added, kind="BPE"):
    folder.mkdir(exist_ok=True)
    words = [f"w{number}" for number in range(ordinary)]
    if kind == "BPE":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, -1.0) for word in words]))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
@pytest.mark.parametrize("to", ["hf", "maxtext"])
def test_a_tokenizer_larger_than_the_embedding_is_an_error(tiny, tmp_path, to, kind):
    model, out = tiny("qwen3"), tmp_path / "out"
    flags = "--to", to, "--tokenizer", with_tokenizer(tmp_path / "larger", 111, "<a>", "<b>", kind=kind)
    assert_mentions(cli.refusal(model, out, *flags), "113 tokens", "112 rows", "<b>", "--vocab-size 113")
    assert cli.convert(model, out, *flags, "--vocab-size", 113)["warnings"] == []
    assert "113 tokens" in cli.refusal(out, tmp_path / "cut", "--vocab-size", 112)
    own = with_tokenizer(shutil.copytree(model, tmp_path / "own"), 120, kind=kind)
    assert "120 tokens" in cli.refusal(own, tmp_path / "copy", "--to", to)


def test_added_tokens_that_only_the_settings_list_count_too(tiny, tmp_path):
    folder = with_tokenizer(tmp_path / "larger", 100)
    (folder / "tokenizer_config.json").write_text(
        json.dumps(dict(added_tokens_decoder={"114": dict(content="<c>")}))
    )
    assert "115 tokens" in cli.refusal(tiny("qwen3"), tmp_path / "out", "--tokenizer", folder)


def test_a_model_that_came_with_added_tokens_past_its_embedding_converts(tiny, tmp_path):
    """Gemma 3 1B has no row for its image token."""
    gemma = with_tokenizer(shutil.copytree(tiny("gemma3"), tmp_path / "gemma"), 112, "<image_soft_token>")
    assert cli.convert(gemma, tmp_path / "maxtext")["warnings"] == []
    assert cli.convert(tmp_path / "maxtext", tmp_path / "back", "--tokenizer", gemma)["warnings"] == []
    assert_same_weights(tmp_path / "back", gemma)
    other = with_tokenizer(shutil.copytree(tiny("qwen3"), tmp_path / "other"), 112, "[PAD]")
    (warning,) = cli.convert(other, tmp_path / "out")["warnings"]
    assert_mentions(warning, "[PAD]", "--vocab-size 113")


def test_a_token_that_was_added_without_its_row_is_an_error(tiny, tmp_path):
    model = with_tokenizer(shutil.copytree(tiny("qwen3"), tmp_path / "hf"), 112, "<tool>", "[PAD]")
    assert "--vocab-size 114" in cli.refusal(model, tmp_path / "out")
    cli.convert(tiny("qwen3"), tmp_path / "maxtext")
    assert "--vocab-size 114" in cli.refusal(tmp_path / "maxtext", tmp_path / "out", "--config", model)
    assert "114 tokens" in cli.convert(model, tmp_path / "out", "--allow", "mismatch")["warnings"][0]
