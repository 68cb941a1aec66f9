"""The forward pass against transformers', and the verdicts of `verify`."""

import functools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from benchmarks import generate, shapes
from support import cli, faults, stock_transformers
from support.conditions import full
from support.families import FAMILIES, LLAMA3_SCALING, TOKENS, cycle, families, layouts_of, yarn
from support.weights import edited, read_config, read_weights, write_weights
from support.zstd_frames import in_zstd_frames

# Longer than every window and chunk of the tiny models.
IDS = [[(7 + 29 * i + i * i) % 96 + 3 for i in range(40)]]
INDEXED = ("deepseek3.2", "glm5.1")


@pytest.fixture(scope="session")
def recorded(tiny, tmp_path_factory):
    @functools.cache
    def reference(family):
        return stock_transformers.record(
            tiny(family), tmp_path_factory.mktemp(family) / "ref.safetensors", IDS
        )

    return reference


def verdict(checkpoint, *flags, ok=True):
    report = cli.report("verify", checkpoint, *flags, status=0 if ok else 1)
    assert report["ok"] == ok
    return report


def logits_only(reference, file):
    tensors = read_weights(reference)
    return write_weights(file, {name: tensors[name] for name in ("input_ids", "logits")})


def faulty(model, folder, fault):
    config, layers = read_config(model), []
    edited(model, folder, lambda weights: layers.append(fault(weights, config.get("text_config", config))))
    return folder, layers[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_meets_transformers_in_every_form(tiny, recorded, tmp_path, family):
    for layout in layouts_of(family):
        cli.convert(tiny(family), tmp_path / layout, "--layout", layout)
    forms = (tiny(family), *(tmp_path / layout for layout in layouts_of(family)))
    reports = [verdict(form, "--logits", recorded(family)) for form in forms]
    assert reports[0]["max_abs"] < 5e-4
    assert (reports[0]["top1"], reports[0]["rounding"], reports[0]["first_bad_layer"]) == (1, None, None)
    assert len({report["max_abs"] for report in reports}) == 1
    assert verdict(forms[1], "--against", forms[0], "--threads", "1")["max_abs"] == 0


@pytest.mark.parametrize("family", families("llama3.1", "gemma2", "deepseek3", "qwen3.5-moe", but=INDEXED))
def test_each_fault_fails_and_its_layer_is_named(tiny, recorded, tmp_path, family):
    bare = logits_only(recorded(family), tmp_path / "bare.safetensors")
    for fault in faults.faults_of(family):
        model, layer = faulty(tiny(family), tmp_path / fault.__name__, fault)
        assert verdict(model, "--logits", recorded(family), ok=False)["first_bad_layer"] == layer, fault
        verdict(model, "--logits", bare, ok=False)
        # The fault also stands out from rounding.
        cli.convert(model, model / "rounded", "--dtype", "bfloat16")
        report = verdict(model / "rounded", "--against", tiny(family), ok=False)
        assert report["first_bad_layer"] == layer, fault
        assert report["first_bad_block"] == ("experts" if fault is faults.experts_swapped else "attention")
        assert report["differing"]
        assert all(f"layers_{layer}/" in tensor["name"] for tensor in report["differing"])


@pytest.mark.parametrize("family", families("llama2", "gemma3", "mixtral", "gpt-oss", "qwen3.5", but=INDEXED))
def test_rounding_passes(tiny, tmp_path, family):
    def refine(weights):
        rng = np.random.default_rng(0)
        for name, array in weights.items():
            weights[name] = (array.astype("f4") * rng.uniform(0.99, 1.01, array.shape)).astype("f4")

    fine = edited(tiny(family), tmp_path / "fine", refine, torch_dtype="float32")
    reference = stock_transformers.record(fine, tmp_path / "ref.safetensors", IDS)
    bare = logits_only(reference, tmp_path / "bare.safetensors")
    for to in ("maxtext", "hf"):
        cli.convert(fine, tmp_path / to, "--to", to, "--dtype", "bfloat16")
        for flags in (("--logits", reference), ("--against", fine), ("--logits", bare)):
            if family in ("qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma4-e4b") and bare in flags:
                # These random models magnify rounding to where the allowance for logits alone ends.
                report = cli.report("verify", tmp_path / to, *flags, status=None)
                assert "magnifies rounding" in report["notes"][0]
                assert report["abs_limit"] == pytest.approx(0.4 * read_weights(bare)["logits"].std(), 0.05)
                if family not in faults.ROUTED:
                    assert report["ok"] == (report["max_abs"] <= report["abs_limit"])
                continue
            report = verdict(tmp_path / to, *flags)
            assert report["max_abs"] > 1e-3
            assert "rounded to bfloat16" in report["rounding"]
        verdict(tmp_path / to, "--logits", bare, "--atol", "1e-3", ok=False)


@pytest.mark.parametrize("family", INDEXED)
def test_a_difference_is_judged_only_while_the_indexer_keeps_every_token(tiny, recorded, tmp_path, family):
    model, layer = faulty(tiny(family), tmp_path / "faulty", faults.transposed)
    bare = logits_only(recorded(family), tmp_path / "bare.safetensors")
    assert "at most 7 tokens" in cli.error("verify", model, "--logits", bare)
    short = stock_transformers.record(tiny(family), tmp_path / "short.safetensors", [IDS[0][:7]])
    assert verdict(model, "--logits", short, ok=False)["first_bad_layer"] == layer


VARIANTS = {
    "linear": ("llama2", dict(rope_scaling=dict(rope_type="linear", factor=4.0))),
    "dynamic": ("llama2", dict(rope_scaling=dict(rope_type="dynamic", factor=4.0))),
    "llama3": (
        "llama3.1",
        dict(rope_scaling=LLAMA3_SCALING | dict(factor=32.0, original_max_position_embeddings=64)),
    ),
    "yarn": ("qwen3", yarn(32, 4.0, rope_type="yarn", attention_factor=1.3, beta_fast=4.0)),
    "window": ("mistral", dict(sliding_window=5, hidden_act="gelu")),
    "late window": ("qwen2.5", dict(use_sliding_window=True, max_window_layers=1)),
    "global yarn": ("olmo3", dict(rope_parameters=None, **yarn(32, 8.0, rope_type="yarn"))),
    "other pattern": (
        "gemma3",
        dict(
            layer_types=cycle(14, 3),
            sliding_window_pattern=3,
            query_pre_attn_scalar=20,
            tie_word_embeddings=False,
        ),
    ),
    "greedy groups": (
        "deepseek2",
        dict(topk_method="group_limited_greedy", n_group=3, topk_group=2, q_lora_rank=12),
    ),
    "halves": ("deepseek3", dict(rope_interleave=False, norm_topk_prob=False, rms_norm_eps=1e-3)),
    "no renormalising": ("qwen3-moe", dict(norm_topk_prob=False)),
    "hot": (
        "llama4",
        dict(text_config=FAMILIES["llama4"]["text_config"] | dict(floor_scale=4, num_experts_per_tok=2)),
    ),
    "wide": ("qwen2.5", dict(hidden_size=264, intermediate_size=515, vocab_size=1003)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_sizes_windows_and_rotary_scalings(tmp_path, variant):
    family, changes = VARIANTS[variant]
    model = stock_transformers.make_model(tmp_path / "hf", FAMILIES[family] | changes)
    ids = np.random.default_rng(0).integers(3, 100, (2, 101)).tolist()
    reference = stock_transformers.record(model, tmp_path / "ref.safetensors", ids)
    cli.convert(model, tmp_path / "maxtext", "--allow", "inexact")
    report = verdict(tmp_path / "maxtext", "--logits", reference)
    assert report["max_abs"] < 2e-4
    assert report["tokens"] == 202


@pytest.mark.parametrize("family", [pytest.param("llama2", marks=pytest.mark.full), "llama3.1"])
def test_maxtexts_own_tree_and_its_export_pass_and_the_other_ordering_fails(tiny, tmp_path, family):
    from support import stock_converter

    model, name = tiny(family), stock_converter.MODEL_NAMES[family]
    ids = [[(5 + 31 * i) % 100 for i in range(64)]]
    reference = stock_transformers.record(model, tmp_path / "ref.safetensors", ids)
    args = cli.convert(model, tmp_path / "ours")["maxtext_args"]
    stock = stock_converter.convert(family, model, tmp_path / "stock", args, devices=16)
    verdict(stock, "--config", model, "--logits", reference)
    verdict(stock, "--against", model)

    other = "llama2-7b" if family == "llama3.1" else "llama3.1-8b"
    for ordering, ok in ((name, True), (other, False)):
        cli.convert(
            stock,
            tmp_path / ordering,
            "--config",
            model,
            "--model",
            ordering,
            *["--allow", "mismatch"] * (not ok),
        )
        assert verdict(tmp_path / ordering, "--logits", reference, ok=ok)["first_bad_layer"] == (
            None if ok else 0
        )


def test_swapped_experts_among_many_are_found_though_their_router_often_nearly_ties(tiny, tmp_path):
    model = tiny("qwen3-moe", num_experts=128, num_experts_per_tok=8)
    reference = stock_transformers.record(model, tmp_path / "ref.safetensors", IDS)
    found = 0
    for first in range(0, 24, 2):
        names = [f"model.layers.1.mlp.experts.{first + i}.down_proj.weight" for i in (0, 1)]
        swapped = edited(
            model, tmp_path / str(first), lambda weights, names=names: faults.swap(weights, *names)
        )
        report = cli.report("verify", swapped, "--logits", reference, status=None)
        assert report["first_bad_layer"] == (1 if report["max_abs"] > 1e-4 else None)
        found += not report["ok"]
    assert found > 8


def test_a_fault_in_the_head_or_in_few_tokens_stands_out_from_rounding(tiny, recorded, tmp_path):
    def louder(weights):
        weights["model.norm.weight"] *= 1.06

    bare = logits_only(recorded("mixtral"), tmp_path / "bare.safetensors")
    head = edited(tiny("mixtral"), tmp_path / "head", louder)
    late = edited(tiny("mixtral"), tmp_path / "late", sliding_window=33)
    for model in (head, late):
        cli.convert(model, model / "rounded", "--dtype", "bfloat16")
    assert verdict(head / "rounded", "--logits", recorded("mixtral"), ok=False)["first_bad_block"] == "head"
    verdict(late / "rounded", "--logits", bare, ok=False)


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["v_proj", "lm_head"]])
def test_an_adapter_applies_and_its_rounded_merge_passes(tiny, tmp_path, targets):
    from support import stock_peft

    base, adapter = tiny("llama3.1-tied"), tmp_path / "adapter"
    logits = stock_peft.make_adapter(base, adapter, IDS, target_modules=targets)
    reference = write_weights(tmp_path / "ref.safetensors", dict(input_ids=np.array(IDS), logits=logits))
    verdict(base, "--logits", reference, ok=False)
    assert verdict(base, "--adapter", adapter, "--logits", reference)["max_abs"] < 1e-4
    ids = ",".join(map(str, IDS[0]))
    assert (
        cli.report("generate", base, "--adapter", adapter, "--ids", ids)["ids"][0] == logits[0, -1].argmax()
    )
    cli.convert(base, tmp_path / "merged", "--adapter", adapter)
    verdict(tmp_path / "merged", "--logits", reference)
    verdict(base, "--adapter", adapter, "--against", tmp_path / "merged")
    assert "give this with --adapter" in cli.error("verify", adapter, "--logits", reference)


def test_a_nan_in_the_reference_is_not_blamed_on_the_checkpoint(tiny, recorded, tmp_path):
    tensors = {name: array.copy() for name, array in read_weights(recorded("qwen3")).items()}
    tensors["logits"][0, 3, 4] = np.nan
    report = verdict(
        tiny("qwen3"), "--logits", write_weights(tmp_path / "nan.safetensors", tensors), ok=False
    )
    assert (report["first_bad_block"], report["notes"]) == (None, ["the reference itself has NaN or Inf"])


def test_a_bfloat16_reference_loosens_the_limits_and_says_so(tiny, tmp_path):
    model = tiny("qwen3")
    reference = stock_transformers.record(model, tmp_path / "ref.safetensors", IDS, torch.bfloat16)
    report = verdict(model, "--logits", reference)
    assert report["precision"] == "bfloat16"
    assert any("small faults can hide" in note for note in report["notes"])
    swapped, layer = faulty(model, tmp_path / "swapped", faults.layers_swapped)
    assert verdict(swapped, "--logits", reference, ok=False)["first_bad_layer"] == layer


@pytest.mark.parametrize("family", ["qwen3", full("gemma4-e2b"), full("qwen3.5"), full("gemma3")])
def test_a_sample_of_rounded_tokens_leaves_the_others_as_they_are(tiny, tmp_path, family):
    """With 64 tokens or more, the sample runs in the same pass. --atol switches it off."""
    model, ids = tiny(family), [IDS[0], IDS[0][::-1]]
    reference = stock_transformers.record(model, tmp_path / "ref.safetensors", ids, torch.bfloat16)
    bare = logits_only(reference, tmp_path / "bare.safetensors")
    sampled, plain = verdict(model, "--logits", bare), verdict(model, "--logits", bare, "--atol", "100")
    assert "bfloat16" in sampled["rounding"]
    assert all(sampled[key] == plain[key] for key in ("max_abs", "max_kl", "top1", "tokens"))
    for fault in (faults.layers_swapped, faults.transposed, faults.nan):
        verdict(faulty(model, tmp_path / fault.__name__, fault)[0], "--logits", bare, ok=False)


def test_the_figures_are_those_of_numpy(tiny, recorded, tmp_path):
    tensors = read_weights(recorded("qwen3"))
    ours = tensors["logits"][0].astype("f8")
    theirs = (ours + np.random.default_rng(0).normal(0, 0.3, ours.shape)).astype("f4")
    file = write_weights(
        tmp_path / "noisy.safetensors", dict(input_ids=tensors["input_ids"][0], logits=theirs)
    )
    report = verdict(tiny("qwen3"), "--logits", file, ok=False)

    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (theirs.astype("f8"), ours))
    tops = [np.argsort(x)[:, -5:] for x in (ours, theirs)]
    assert report["max_abs"] == pytest.approx(np.abs(ours - theirs).max(), 1e-3)
    assert report["max_kl"] == pytest.approx((np.exp(p) * (p - q)).sum(-1).max(), 1e-3)
    assert report["top1"] == pytest.approx(np.mean(tops[0][:, -1] == tops[1][:, -1]))
    assert report["top5"] == pytest.approx(
        np.mean([len({*a} & {*b}) / 5 for a, b in zip(*tops, strict=True)])
    )
    verdict(tiny("qwen3"), "--logits", file, "--max-kl", 1.01 * report["max_kl"])
    verdict(tiny("qwen3"), "--logits", file, "--atol", 9, "--max-kl", 0.99 * report["max_kl"], ok=False)


@pytest.mark.parametrize(
    ("name", "block", "layer"),
    [
        ("model.embed_tokens.weight", "embedding", None),
        ("model.layers.1.mlp.gate.weight", "experts", 1),
        ("lm_head.weight", "head", None),
    ],
)
def test_a_nan_fails_at_any_limit(tiny, tmp_path, name, block, layer):
    model = edited(tiny("qwen3-moe"), tmp_path / "nan", lambda weights: weights[name][:, 2].fill(np.nan))
    report = verdict(model, "--against", tiny("qwen3-moe"), "--atol", "1e30", ok=False)
    assert (report["max_abs"], report["first_bad_block"], report["first_bad_layer"]) == (None, block, layer)


def test_maxtexts_golden_json_lines(tiny, tmp_path):
    model, file = tiny("qwen3.5-moe"), tmp_path / "golden.jsonl"
    prompts = [TOKENS[0][:3], TOKENS[0][5:14]]
    lines = [
        dict(prompt="é", tokens=ids, logits=stock_transformers.logits(model, [ids])[0].tolist())
        for ids in prompts
    ]
    file.write_bytes(b"\xef\xbb\xbf" + "".join(json.dumps(line) + "\r\n\r\n" for line in lines).encode())
    report = verdict(model, "--logits", file)
    assert report["tokens"] == 12
    assert report["max_abs"] < 1e-4

    for text, message in {
        json.dumps(lines[0]) + "\n" + json.dumps(lines[1])[:-40]: "line 2 is not JSON",
        json.dumps(lines[0] | dict(tokens=[3, 4])): "it has 2 `tokens` and 3 rows of `logits`",
        json.dumps(lines[0] | dict(tokens=[3, 4, 112])): "there is no token 112",
        json.dumps(
            dict(tokens=[3], logits=[[0.1] * 500])
        ): "112 tokens in its vocabulary, and the reference 500",
        "": "it holds no logits",
    }.items():
        file.write_text(text)
        assert message in cli.error("verify", model, "--logits", file)


def test_the_report_and_the_plot_show_the_layer(tiny, recorded, tmp_path):
    model, _ = faulty(tiny("llama3.1"), tmp_path / "transposed", faults.transposed)
    text = cli.run(
        "verify", model, "--against", tiny("llama3.1"), "--plot", tmp_path / "errors.svg", status=1
    ).stdout
    assert "layer 1, in its attention" in text
    assert "decoder/layers_1/self_attention/out/kernel" in text
    bars = ElementTree.parse(tmp_path / "errors.svg").findall("{*}rect/{*}title/..")
    assert len(bars) == 11
    assert [bar[0].text.split(":")[0] for bar in bars if bar.get("fill") != bars[0].get("fill")] == [
        "1 attention"
    ]


def test_what_cannot_be_verified_is_refused(tiny, recorded, tmp_path):
    model, reference = tiny("qwen3"), recorded("qwen3")
    assert "needs one reference" in cli.error("verify", model)
    assert "has 3 layers, and the reference 5" in cli.error("verify", model, "--against", tiny("llama3.1"))
    assert "must hold `input_ids` and `logits`" in cli.error(
        "verify", model, "--logits", model / "model.safetensors"
    )
    lacking = edited(model, tmp_path / "lacking", lambda weights: weights.pop("model.norm.weight"))
    assert "model.norm.weight" in cli.error("verify", lacking, "--logits", reference)
    odd = edited(model, tmp_path / "odd", rope_scaling=dict(rope_type="longrope"))
    assert "no rotary embedding of the type longrope" in cli.error("verify", odd, "--logits", reference)
    unknown = edited(model, tmp_path / "unknown", model_type="falcon")
    assert cli.error("verify", unknown, "--logits", reference).endswith("pass it with --recipe\n")
    assert "--to orbax" in cli.refusal(unknown, tmp_path / "output")
    many = ",".join(["5"] * 30_000)
    assert "larger --memory" in cli.error(
        "verify", model, "--against", model, "--ids", many, "--memory", "64MiB"
    )


@pytest.mark.full
def test_memory_follows_the_budget_also_for_maxtexts_frames(tmp_path):
    model = shapes.dense("qwen3", 512, 12288, 12, 8, vocab_size=8000)  # 520 MB, in frames of 9 MB.
    source = generate.write_model(tmp_path / "source", model)
    flags = ("--against", source, "--ids", "1,2,3,4,5,6,7,8", "--atol", "0", "--memory", "128MiB")
    assert cli.peak_mib("verify", in_zstd_frames(source, tmp_path), *flags) <= 128 + 32
    assert (
        cli.peak_mib("generate", source, "--ids", "1,2", "--max-tokens", "2", "--memory", "64MiB") <= 64 + 32
    )
