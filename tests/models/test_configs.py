"""config.json and the files around it, in the spellings and sizes that occur."""

import json
import shutil

import numpy as np
import pytest

from support import cli, stock_maxtext, stock_transformers
from support.families import FAMILIES, TOKENS
from support.weights import assert_same_weights, edited, read_config, read_weights, write_model


def round_trip(model, folder):
    args = cli.convert(model, folder / "maxtext")["maxtext_args"]
    cli.convert(folder / "maxtext", folder / "back")
    return args, folder / "back"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_spelling_of_transformers_5_means_the_same(tiny, tmp_path, family):
    config = stock_transformers.respelled_config(tiny(family))
    results = []
    for model in (tiny(family), write_model(tmp_path / "hf", config, read_weights(tiny(family)))):
        report = cli.convert(model, tmp_path / "maxtext", "--overwrite")
        results.append((report["maxtext_args"], report["warnings"], cli.digests(tmp_path / "maxtext")))
    assert results[0] == results[1]


def test_a_llama_of_no_published_size(tiny, tmp_path):
    sizes = dict(num_hidden_layers=3, hidden_size=96, head_dim=32, vocab_size=1003)
    model = tiny("llama2", **sizes)
    args, back = round_trip(model, tmp_path)
    assert sizes.items() <= read_config(back).items()
    assert_same_weights(back, model)
    expected = stock_transformers.logits(back, TOKENS)
    np.testing.assert_allclose(stock_maxtext.logits(args, TOKENS), expected, rtol=0, atol=1e-3)


def test_stop_tokens_tokenizer_and_chat_template_come_out_unchanged(tiny, tmp_path):
    model = edited(tiny("qwen3"), tmp_path / "hf", eos_token_id=2)
    files = {
        "generation_config.json": json.dumps(dict(eos_token_id=[7, 2], temperature=0.6)).encode(),
        "tokenizer_config.json": json.dumps(dict(eos_token="<|end|>")).encode(),
        "tokenizer.model": bytes(range(256)),
        "chat_template.jinja": "{{ messages }} → \r\n".encode(),
        "config.json": (model / "config.json").read_bytes(),
    }
    for name, content in files.items():
        (model / name).write_bytes(content)
    _, back = round_trip(model, tmp_path)
    assert {name: (back / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("flags", [[], ["--multimodal"]], ids=["text", "multimodal"])
def test_gemma_3_under_old_and_new_prefixes(tiny, tmp_path, flags):
    old = tiny("gemma3-vision")
    weights = {
        "model."
        + name.replace("language_model.model.", "language_model.").replace("vision_model.", ""): array
        for name, array in read_weights(old).items()
    }
    new = write_model(tmp_path / "new", read_config(old), weights)
    np.testing.assert_array_equal(*(stock_transformers.logits(model, TOKENS) for model in (old, new)))
    assert cli.imported(old, tmp_path / "from-old", *flags) == cli.imported(
        new, tmp_path / "from-new", *flags
    )


def test_the_warnings_of_a_user_s_recipe_are_given_with_the_arguments(tiny, tmp_path):
    recipe = dict(version=1, name="mine", model_types=["qwen3"], include=["qwen3"])
    recipe["warnings"] = [dict(when="layers == 3", say="mind the {layers} layers")]
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    report = cli.convert(tiny("qwen3"), tmp_path / "maxtext", "--recipe", tmp_path / "mine.yaml")
    assert report["warnings"] == ["mind the 3 layers"]


def test_an_unknown_family_is_refused_by_name(tiny, tmp_path):
    message = cli.refusal(edited(tiny("qwen3"), tmp_path / "hf", model_type="mamba"), tmp_path / "output")
    assert "mamba" in message
    assert "--recipe" in message


@pytest.mark.parametrize("value", [None, "many", 0, -3, 2.5, 1 << 60, [3]])
def test_a_senseless_size_is_named(tiny, tmp_path, value):
    model = edited(tiny("qwen3"), tmp_path / "hf", num_hidden_layers=value)
    assert "num_hidden_layers" in cli.refusal(model, tmp_path / "output")


def test_pythons_infinity_in_a_config_is_kept(tiny, tmp_path):
    fields = dict(time_step_limit=[-float("inf"), float("inf")], remark='not "Infinity" \\')
    cli.convert(
        edited(tiny("qwen3"), tmp_path / "model", **fields),
        tmp_path / "wide",
        "--to",
        "hf",
        "--dtype",
        "float32",
    )
    assert read_config(tmp_path / "wide").items() >= fields.items()


def test_a_config_that_is_no_json_is_named(tiny, tmp_path):
    model = edited(tiny("qwen3"), tmp_path / "hf")
    (model / "config.json").write_text('{"model_type": "qwen3",')
    assert "config.json" in cli.refusal(model, tmp_path / "output")


def test_a_built_in_recipe_serves_as_the_start_of_a_user_s_own(tiny, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(cli.run("recipes", "qwen3").stdout)
    own = cli.imported(tiny("qwen3"), tmp_path / "own", "--recipe", recipe)
    assert own == cli.imported(tiny("qwen3"), tmp_path / "built-in")

    lines = [*recipe.read_text().splitlines(), "no_such_field: 1"]
    recipe.write_text("\n".join(lines))
    assert f"mine.yaml:{len(lines)}" in cli.refusal(tiny("qwen3"), tmp_path / "output", "--recipe", recipe)


def test_an_export_from_a_model_name_says_that_it_has_no_tokenizer(tiny, tmp_path):
    cli.convert(tiny("qwen3"), tmp_path / "maxtext")
    shutil.rmtree(tmp_path / "maxtext/0/items/huggingface")
    (tmp_path / "maxtext/0/items/tensorferry.json").unlink()
    recipe = dict(version=1, name="mine", model_types=["qwen3"], include=["qwen3"])
    recipe["models"] = dict(tiny=read_config(tiny("qwen3")))
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    report = cli.convert(
        tmp_path / "maxtext", tmp_path / "hf", "--recipe", tmp_path / "mine.yaml", "--model", "tiny"
    )
    assert any("no tokenizer" in note for note in report["notes"])
    assert_same_weights(tmp_path / "hf", tiny("qwen3"))


def test_a_mistyped_model_name_is_refused_with_a_recipe_of_one_s_own(tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text(cli.run("recipes", "llama").stdout)
    flags = ("--recipe", tmp_path / "mine.yaml", "--model", "lama3.1-8b")
    assert "did you mean llama3.1-8b" in cli.refusal(tiny("llama3.1"), tmp_path / "maxtext", *flags)
