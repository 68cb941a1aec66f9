"""`--to hf` writes a folder that transformers loads as that model, or nothing."""

import json

import numpy as np
import pytest

import tensorferry
from support import cli, stock_transformers
from support.weights import (
    BF16,
    FP8,
    INDEX,
    assert_same_weights,
    edited,
    read_config,
    read_weights,
    write_weights,
)

IDS = [[5, 17, 40, 3, 88, 61]]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"
VALUE_HEAD = {"v_head.summary.weight": np.ones((1, 48), BF16), "v_head.summary.bias": np.ones(1, BF16)}


@pytest.fixture
def model(tiny):
    return tiny("qwen3")


def renamed(rename):
    def change(weights):
        for name in list(weights):
            weights[rename(name)] = weights.pop(name)

    return change


def as_fp8(weights, **beside):
    """Quantizes in place, with a scale that is exact. Returns the values."""
    values = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name], weights[name + "_scale"] = (
            (weights[name].astype("f4") * 64).astype(FP8),
            np.float32(1 / 64),
        )
        values[name] = (weights[name].astype("f4") / 64).astype(BF16)
    weights.update(beside)
    return values


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("route", ["hf", "maxtext", "orbax"])
def test_nan_and_inf_stop_every_route(model, tmp_path, route, value):
    source = edited(model, tmp_path / "source", lambda weights: weights["model.norm.weight"].put(47, value))
    if route != "hf":
        source = cli.convert(source, tmp_path / route, "--to", route)["destination"]
    message = cli.refusal(source, tmp_path / "out", "--to", "hf")
    assert f"model.norm.weight holds {'NaN' if np.isnan(value) else 'Inf'}" in message
    tensorferry.convert(source, tmp_path / "out", to="hf", allow=["nan"])
    assert_same_weights(tmp_path / "out", tmp_path / "source")


@pytest.mark.parametrize("to", ["hf", "maxtext"])
def test_a_cast_that_overflows_stops(model, tmp_path, to):
    source = edited(model, tmp_path / "source", lambda weights: weights["model.norm.weight"].put(0, 1e6))
    assert "wider --dtype" in cli.refusal(source, tmp_path / "out", "--to", to, "--dtype", "float16")


@pytest.mark.parametrize("to", ["hf", "maxtext"])
def test_the_error_offers_to_drop_a_value_head(model, tmp_path, to):
    source = edited(model, tmp_path / "source", lambda weights: weights.update(VALUE_HEAD))
    message = cli.refusal(source, tmp_path / "out", "--to", to)
    assert "value head" in message
    assert "--drop 'v_head.*'" in message
    assert "--drop head names no tensor" in cli.refusal(source, tmp_path / "out", "--drop", "head")
    for i, flags in enumerate(
        [["--drop", "v_head.*"], ["--drop", "v_head"], ["--drop", "summary.bias", "--drop", "v_head"]]
    ):
        report = cli.convert(source, tmp_path / f"out{i}", "--to", to, *flags)
        assert {each["name"] for each in report["left_out"]} == VALUE_HEAD.keys()
        assert cli.report("diff", tmp_path / f"out{i}", model)["equal"]


def test_a_missing_tensor_stops_unless_that_is_allowed(model, tmp_path):
    source = edited(model, tmp_path / "source", tie_word_embeddings=False)
    assert "--allow mismatch" in cli.refusal(source, tmp_path / "out", "--to", "hf")
    assert cli.convert(source, tmp_path / "maxtext", "--allow", "mismatch")["warnings"]
    assert cli.convert(tmp_path / "maxtext", tmp_path / "out", "--allow", "mismatch")["warnings"]
    assert_same_weights(tmp_path / "out", model)


def test_a_classifier_keeps_its_own_head(model, tmp_path):
    head, classes = {"score.weight": np.ones((2, 48), BF16)}, ["Qwen3ForSequenceClassification"]
    source = edited(model, tmp_path / "source", lambda weights: weights.update(head), architectures=classes)
    assert cli.convert(source, tmp_path / "out", "--to", "hf")["warnings"] == []
    assert_same_weights(tmp_path / "out", source)


def test_a_tree_with_foreign_names_is_refused(model, tmp_path):
    tensorferry.save(tmp_path / "tree", dict(transformer=dict(embedder=np.ones((4, 4), "f4"))))
    message = cli.refusal(tmp_path / "tree", tmp_path / "out", "--to", "hf", "--config", model)
    assert "neither MaxText's names nor Hugging Face's" in message


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "module._orig_mod." + name,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp."),
    ],
    ids=["outside", "inside"],
)
@pytest.mark.parametrize("to", ["hf", "maxtext"])
def test_the_keys_of_wrappers_are_removed(model, tmp_path, rename, to):
    source = edited(model, tmp_path / "source", renamed(rename))
    cli.convert(source, tmp_path / "first", "--to", to)
    cli.convert(tmp_path / "first", tmp_path / "out", "--to", "hf")
    assert_same_weights(tmp_path / "out", model)
    assert cli.report("diff", source, model)["equal"]


@pytest.mark.parametrize("marker", ["file", "field"])
def test_nothing_calls_a_dequantized_model_quantized(model, tmp_path, marker):
    values, modelopt = {}, dict(quant_algo="FP8", kv_cache_quant_algo="FP8")
    scales = {
        f"model.layers.0.self_attn.{end}": np.float32(1) for end in ("k_proj.k_scale", "q_proj.input_scale")
    }
    fields = dict(quantization_config=modelopt) if marker == "field" else {}
    source = edited(
        model, tmp_path / "source", lambda weights: values.update(as_fp8(weights, **scales)), **fields
    )
    (source / "hf_quant_config.json").write_text(json.dumps(dict(quantization=modelopt)))
    expected = edited(model, tmp_path / "expected", lambda weights: weights.update(values))
    cli.convert(source, tmp_path / "maxtext")
    for name in ("source", "maxtext"):
        assert cli.convert(tmp_path / name, tmp_path / f"{name}-out", "--to", "hf")["files"] == [
            "config.json"
        ]
        assert read_config(tmp_path / f"{name}-out") == read_config(model)
        assert_same_weights(tmp_path / f"{name}-out", expected)


def test_weights_that_cannot_be_dequantized_are_refused(model, tmp_path):
    source = edited(model, tmp_path / "source", as_fp8)
    (source / "hf_quant_config.json").write_text(json.dumps(dict(quantization=dict(quant_algo="NVFP4"))))
    assert "quantized as NVFP4" in cli.refusal(source, tmp_path / "out", "--to", "hf", "--dtype", "bfloat16")


def test_experts_are_fused_where_transformers_needs_that(tiny, tmp_path):
    def split(weights):
        for name in [name for name in weights if ".experts." in name]:
            stem, kinds = name.rsplit(".", 1)[0], ["gate", "up"] if "gate_up" in name else ["down"]
            for number, expert in enumerate(weights.pop(name)):
                for kind, part in zip(kinds, np.split(expert.T, len(kinds)), strict=True):
                    weights[f"{stem}.{number}.{kind}_proj.weight"] = part

    cli.convert(edited(tiny("llama4"), tmp_path / "source", split), tmp_path / "out", "--to", "hf")
    assert_same_weights(tmp_path / "out", tiny("llama4"))


def test_a_tokenizer_is_taken_as_a_set(model, tmp_path):
    source, other = edited(model, tmp_path / "source"), tmp_path / "other"
    assert any(
        "no tokenizer" in note for note in cli.convert(source, tmp_path / "bare", "--to", "hf")["notes"]
    )
    other.mkdir()
    assert "has no tokenizer.json" in cli.refusal(source, tmp_path / "out", "--tokenizer", other)
    for name in ("vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"):
        (source / name).write_text("{}")
    (other / "tokenizer.json").write_text('{"other": 1}')
    report = tensorferry.convert(source, tmp_path / "out", to="hf", tokenizer=other)
    assert report["files"] == ["config.json", "generation_config.json", "tokenizer.json"]
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"other": 1}'


def test_a_sentence_transformers_folder_keeps_its_modules(model, tmp_path):
    source = edited(model, tmp_path / "source", renamed(lambda name: name.removeprefix("model.")))
    names = ["modules.json", "1_Pooling/config.json", "2_Dense/config.json"]
    for name in names:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps([name]))
    names.append(
        write_weights(source / "2_Dense/model.safetensors", {"linear.weight": np.eye(3)}).relative_to(source)
    )
    cli.convert(source, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "out")
    assert all((tmp_path / "out" / name).read_bytes() == (source / name).read_bytes() for name in names)
    assert cli.report("check", tmp_path / "out")["ok"]


def test_an_index_may_disagree_where_transformers_loads_it(model, tmp_path):
    source = edited(model, tmp_path / "source", shards=2)
    index = json.loads((source / INDEX).read_text())
    places = index["weight_map"]
    places["lm_head.weight"] = places.pop("model.norm.weight")
    (source / INDEX).write_text(json.dumps(index))
    assert cli.report("check", source)["ok"]
    cli.convert(source, tmp_path / "out", "--to", "hf")
    np.testing.assert_array_equal(
        *(stock_transformers.logits(each, IDS) for each in (tmp_path / "out", model))
    )
    (source / "config.json").write_text(json.dumps(read_config(model) | dict(tie_word_embeddings=False)))
    assert "lacks lm_head.weight" in cli.report("check", source, status=1)["damaged"][0]["problem"]


def emptied(weights):
    weights.update({name: each.ravel()[:0] for name, each in weights.items() if each.ndim > 1})


def flattened(weights):
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].ravel()


@pytest.mark.parametrize(
    ("change", "cause", "is_usable"),
    [
        (emptied, "ZeRO-3", False),
        (flattened, "FSDP", False),
        (renamed(lambda name: name.replace("model.embed_tokens", "tok_embeddings")), "Mistral's", True),
    ],
)
def test_the_tensors_show_a_cause(model, tmp_path, change, cause, is_usable):
    source = edited(model, tmp_path / "source", change)
    for to in ("hf", "maxtext"):
        assert cause in cli.refusal(source, tmp_path / "out", "--to", to)
    assert cli.report("check", source, status=None)["ok"] == is_usable


def test_the_files_show_a_cause(model, tmp_path):
    headless = edited(model, tmp_path / "headless", renamed(lambda name: name[6:]), tie_word_embeddings=False)
    mlx = edited(model, tmp_path / "mlx", quantization=dict(bits=4, group_size=32))
    packed = {"model.layers.0.self_attn.q_proj.weight": np.zeros((56, 6), "u4")}
    write_weights(mlx / "model.safetensors", read_weights(model) | packed, dict(format="mlx"))
    stale = edited(model, tmp_path / "stale", shards=2)
    (stale / INDEX).write_text((stale / INDEX).read_text().replace("-of-00002", "-of-00005"))
    pointer = edited(model, tmp_path / "pointer")
    (pointer / "tokenizer.json").write_text(LFS_POINTER)
    config = edited(model, tmp_path / "config")
    (config / "config.json").write_text(LFS_POINTER)
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/__0_0.distcp").write_text("?")
    causes = {headless: "without a head", mlx: "MLX", stale: "the index is left", tmp_path / "dcp": "DCP"}
    for source, cause in (causes | {pointer: "git lfs pull", config: "git lfs pull"}).items():
        assert cause in cli.refusal(source, tmp_path / "out", "--to", "hf", "--dtype", "bfloat16")


def test_without_evidence_no_cause_is_named(model, tmp_path):
    source = edited(model, tmp_path / "source", renamed(lambda name: name.replace("q_norm", "odd")))
    assert "likely cause" not in cli.refusal(source, tmp_path / "out")


@pytest.mark.parametrize("route", ["hf", "maxtext"])
def test_names_follow_the_class_of_the_config(model, tmp_path, route):
    source = edited(model, tmp_path / "source", renamed(lambda name: "language_model." + name))
    cli.convert(source, tmp_path / "first", "--to", route)
    cli.convert(tmp_path / "first", tmp_path / "out", "--to", "hf")
    assert_same_weights(tmp_path / "out", model)


def without(part):
    return lambda weights: [weights.pop(name) for name in list(weights) if part in name]


@pytest.mark.parametrize(
    ("family", "change", "fields", "problem"),
    [
        ("llama2", None, dict(attention_bias=True), "its config has attention_bias"),
        ("gemma2", None, dict(num_hidden_layers=7), "layers"),
        ("gemma2", None, dict(num_hidden_layers=3), "layers"),
        ("qwen3", None, dict(architectures=["Qwen3ForSequenceClassification"]), "no head for that task"),
        (
            "llama2",
            without("lm_head"),
            dict(architectures=["LlamaForCausalLMWithValueHead"]),
            "lacks the output head",
        ),
        ("gemma3-vision", without("vision_tower"), {}, "vision_tower"),
        ("qwen3", lambda weights: weights.update({"model.norm.weight": np.ones(48, "u1")}), {}, "is uint8"),
    ],
)
def test_what_transformers_would_leave_random_stops(tiny, tmp_path, family, change, fields, problem):
    source = edited(tiny(family), tmp_path / "source", change, **fields)
    assert problem in cli.refusal(source, tmp_path / "out", "--to", "hf")


def test_a_variant_that_maxtext_lacks_is_exported(tiny, tmp_path):
    assert cli.convert(tiny("llama2", attention_bias=True), tmp_path / "out", "--to", "hf")["warnings"] == []
    assert_same_weights(tmp_path / "out", tiny("llama2", attention_bias=True))


def test_an_export_stops_at_the_end_token_of_its_new_tokenizer(model, tmp_path):
    (tmp_path / "new").mkdir()
    added = [dict(id=2, content="</s>"), dict(id=7, content="<|end|>")]
    (tmp_path / "new/tokenizer.json").write_text(json.dumps(dict(added_tokens=added)))
    (tmp_path / "new/tokenizer_config.json").write_text(json.dumps(dict(eos_token="<|end|>")))
    source = edited(model, tmp_path / "source")
    (source / "generation_config.json").write_text(json.dumps(dict(eos_token_id=2, top_k=5)))
    cli.convert(source, tmp_path / "out", "--to", "hf", "--tokenizer", tmp_path / "new")
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == dict(
        eos_token_id=[7, 2], top_k=5
    )
