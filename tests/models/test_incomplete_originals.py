"""A stock checkpoint has no fingerprint, so its original must have every tensor that the config calls for."""

import json
import re
import shutil

import numpy as np
import pytest

from support import cli, m3_models, named_class, stream_models, towers
from support.families import FAMILIES, nested
from support.launcher_models import MISTRAL_SMALL
from support.weights import (
    BF16,
    assert_same_weights,
    edited,
    read_config,
    read_weights,
    unrecorded,
    write_model,
)


def gemma4():
    config = towers.gemma4()
    config["vision_config"] |= dict(use_clipped_linears=True, num_key_value_heads=1, head_dim=12)
    audio = dict(hidden_size=28, num_attention_heads=2, num_hidden_layers=2, output_proj_dims=22)
    return config | dict(audio_config=audio | dict(subsampling_conv_channels=[128, 3], conv_kernel_size=7))


def omni():
    def stack(width, **fields):
        sizes = dict(hidden_size=width, intermediate_size=width + 2, num_hidden_layers=2, head_dim=6)
        return sizes | dict(num_attention_heads=4, num_key_value_heads=2) | fields

    experts = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=10)
    talker = dict(
        text_config=stack(16, vocab_size=34, shared_expert_intermediate_size=14, **experts),
        code_predictor_config=stack(20, vocab_size=38, num_code_groups=3, attention_bias=True),
        thinker_hidden_size=48,
        spatial_merge_size=2,
    )
    sound = stack(28, codebook_size=5, num_quantizers=3, decoder_dim=44)
    sound |= dict(upsample_rates=[4, 3], upsampling_ratios=[5])
    return towers.omni() | dict(enable_audio_output=True, talker_config=talker, code2wav_config=sound)


def kimi_k2_5():
    tower = dict(hidden_size=16, intermediate_size=22, num_hidden_layers=2, num_attention_heads=2)
    tower |= dict(patch_size=3, pos_emb_height=5, pos_emb_width=7)
    config = nested("kimi_k25", FAMILIES["deepseek3"], vision_config=tower, projection_hidden_size=16)
    return towers.named(config, "Kimi_K25ForConditionalGeneration")


def glm5_3():
    config = m3_models.glm5_3()
    config["vision_config"] |= dict(depth=2, intermediate_size=10)
    return config


def with_tensors(make, config, shapes):
    """transformers has no class for these parts, so their shapes follow those of the published files."""

    def build(folder):
        model = make(folder.with_name("text"), config)
        more = {name: np.ones(shape, BF16) for name, shape in shapes.items()}
        return write_model(folder, read_config(model), read_weights(model) | more)

    return build


def kimi_k3():
    tower = dict(vt_hidden_size=8, vt_intermediate_size=10, vt_num_hidden_layers=1, qkv_hidden_size=12)
    block = {"norm0": 8, "norm1": 8, "wqkv": (36, 8), "wo": (8, 12), "mlp.fc0": (10, 8), "mlp.fc1": (8, 10)}
    shapes = {f"vision_tower.encoder.blocks.0.{name}": shape for name, shape in block.items()}
    shapes |= {"vision_tower.patch_embed.proj": (8, 3, 14, 14), "vision_tower.patch_embed.pos_emb": (4, 4, 8)}
    shapes |= {"vision_tower.encoder.final_layernorm": 8, "mm_projector.post_norm": 48}
    shapes |= {"mm_projector.proj.0": (32, 32), "mm_projector.proj.2": (48, 32)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    return with_tensors(m3_models.make_model, m3_models.kimi_k3() | dict(vision_config=tower), shapes)


def with_layers(config, layers_of, shapes):
    """Like with_tensors, and adds the layers that `layers_of` makes of the model's own."""

    def build(folder):
        model = with_tensors(stream_models.make_model, config, shapes)(folder.with_name("partial"))
        return edited(model, folder, lambda weights: weights.update(layers_of(weights)))

    return build


def below(weights, prefix):
    return {name.removeprefix(prefix): array for name, array in weights.items() if name.startswith(prefix)}


DSPARK = dict(dspark_block_size=5, dspark_target_layer_ids=[3, 4], dspark_markov_rank=6)
DSPARK_SHAPES = {"mtp.0.main_proj.weight": (48, 96), "mtp.0.main_norm.weight": 48, "mtp.1.norm.weight": 48}
DSPARK_SHAPES["mtp.1.confidence_head.proj.weight"] = (1, 54)


def drafts(weights, experts=5):
    """A draft layer is one of the model's without its compressor and indexer, and may have fewer experts."""
    unwanted = re.compile(rf"compressor|indexer|experts\.[{experts}-9]")
    return {
        f"mtp.{number}.{name}": array[:experts] if name.startswith("ffn.gate") else array
        for name, array in below(weights, "layers.2.").items()
        for number in range(2)
        if not unwanted.search(name)
    }


def deepseek4():
    shapes = DSPARK_SHAPES | {f"mtp.1.markov_head.markov_w{i}.weight": (112, 6) for i in (1, 2)}
    shapes |= {"mtp.1.hc_head_fn": (3, 144), "mtp.1.hc_head_base": 3, "mtp.1.hc_head_scale": 1}
    return with_layers(stream_models.deepseek4(num_nextn_predict_layers=0, **DSPARK), drafts, shapes)


def hy4():
    def prediction(weights):
        layer = below(weights, "model.layers.5.")
        return {f"model.mtp_layers.0.{name}": layer[name] for name in layer if not name.startswith("hc_")}

    config = stream_models.hy4()
    embed = config["hidden_size"]
    shapes = dict(enorm=embed, hnorm=embed, final_layernorm=embed, eh_proj=(embed, 2 * embed))
    return with_layers(config, prediction, {f"model.mtp_layers.0.{k}.weight": v for k, v in shapes.items()})


def weaver(folder):
    """The generators' names are those of diffusers' Cosmos3OmniTransformer."""
    twins = dict(to_q="add_q_proj", to_k="add_k_proj", to_v="add_v_proj", to_out="to_add_out")
    twins |= dict(norm_q="norm_added_q", norm_k="norm_added_k")
    for module in ("mlp", "norm", "input_layernorm", "post_attention_layernorm"):
        twins[module] = f"{module}_moe_gen"

    def add_generators(weights):
        for name in [name for name in weights if name.startswith(("layers.", "norm."))]:
            weights[".".join(twins.get(key, key) for key in name.split("."))] = weights[name]
        (embed,) = weights["norm.weight"].shape
        biased = {"proj_in": (embed, 12), "proj_out": (12, embed)}
        biased |= {"audio_proj_in": (embed, 5), "audio_proj_out": (5, embed)}
        biased |= {"time_embedder.linear_1": (embed, 256), "time_embedder.linear_2": (embed, embed)}
        tables = {"in.fc": 3 * embed, "in.bias": embed, "out.fc": 3 * embed, "out.bias": 3}
        shapes = with_biases(biased) | {f"action_proj_{k}.weight": (2, size) for k, size in tables.items()}
        shapes |= dict(audio_modality_embed=embed, action_modality_embed=embed)
        weights |= {name: np.ones(shape, BF16) for name, shape in shapes.items()}

    model = named_class.make_model(folder.with_name("language"), towers.weaver())
    return edited(model, folder, add_generators)


def with_biases(modules):
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[0] for name, shape in modules.items()}


def deepseek4_1():
    config = stream_models.deepseek4_1()
    config["text_config"] |= DSPARK | dict(num_nextn_predict_layers=2, dspark_n_routed_experts=3)
    embed = config["text_config"]["hidden_size"]
    config["vision_config"] = dict(num_hidden_layers=1, hidden_size=8, intermediate_size=10, patch_size=2)
    biased = {"vision.patch_embed.proj": (8, 12), "aligner.w1": (embed, 72), "aligner.w2": (embed, embed)}
    biased |= {"vision.blocks.0.attn.wqkv": (24, 8), "vision.blocks.0.attn.wo": (8, 8)}
    plain = {"vision.norm": 8, "vision.blocks.0.norm1": 8, "vision.blocks.0.norm2": 8}
    plain |= {"vision.blocks.0.mlp.w1": (20, 8), "vision.blocks.0.mlp.w2": (8, 10)}
    plain |= {"mtp.1.markov_head.embed": (112, 6), "mtp.1.markov_head.head": (112, 6)}
    shapes = {f"{name}.weight": shape for name, shape in plain.items()} | with_biases(biased) | DSPARK_SHAPES
    shapes |= {f"layers.{number}.ffn.gate.bias_vl": 5 for number in range(9)}
    shapes |= dict.fromkeys(["image_start", "image_newline", "image_end"], embed)
    return with_layers(config, lambda weights: drafts(weights, experts=3), shapes)


def made_by(module, config):
    return lambda folder: module.make_model(folder, config)


# Each has a function that writes the model, and a pattern for the tensors that no rule converts.
MODELS = {
    "gemma4": (made_by(named_class, gemma4()), "vision|audio"),
    "qwen3-omni": (made_by(named_class, omni()), "talker|code2wav"),
    "mistral3": (made_by(named_class, MISTRAL_SMALL | dict(multimodal_projector_bias=True)), "vision|modal"),
    "kimi-k2.5": (made_by(named_class, kimi_k2_5()), "vision|mm_projector"),
    "glm5.3": (made_by(m3_models, glm5_3()), "visual"),
    "flash-next": (made_by(m3_models, m3_models.CONFIGS["qwen3.8-flash-next"]), "visual"),
    "kimi-k3": (kimi_k3(), "vision|mm_projector"),
    "deepseek4.1": (deepseek4_1(), "vision|aligner|image_|bias_vl|mtp"),
    "deepseek4": (deepseek4(), "mtp"),
    "hy4": (hy4(), "mtp"),
    "weaver": (weaver, "moe_gen|add|proj_(in|out)|time_|modality"),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Returns a model, and a stock checkpoint that was made from it with those flags."""

    def make(family, *flags):
        folder = tmp_path_factory.mktemp("whole")
        model = MODELS[family][0](folder / "hf")
        cli.convert(model, folder / "maxtext", *flags)
        return model, unrecorded(folder / "maxtext")

    return make


def without(model, folder, pattern):
    return edited(model, folder, lambda w: [w.pop(name) for name in list(w) if re.search(pattern, name)])


def check_tensors(model, checkpoint, names, folder):
    for i, name in enumerate(names):
        lacking = without(model, folder / f"lacking-{i}", f"^{re.escape(name)}$")
        refusal = cli.refusal(checkpoint, folder / "no", "--config", lacking)
        assert name.endswith(re.search(r"it lacks (\S+),", refusal)[1])
        odd = edited(model, folder / f"odd-{i}", lambda w, name=name: w.update({name: w[name][None]}))
        assert f"its {name} has the shape [1" in cli.refusal(checkpoint, folder / "no", "--config", odd)


@pytest.mark.parametrize("step", [20, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("family", MODELS)
def test_each_tensor_must_be_there_with_its_shape(made, tmp_path, family, step):
    model, checkpoint = made(family)
    report = cli.convert(checkpoint, tmp_path / "back", "--config", model)
    assert read_weights(tmp_path / "back").keys() == read_weights(model).keys()
    assert not any("no recipe describes" in note for note in report["notes"])
    names = [name for name in sorted(read_weights(model)) if re.search(MODELS[family][1], name)]
    assert names
    check_tensors(model, checkpoint, names[::step], tmp_path)


@pytest.mark.parametrize(
    ("family", "flags", "part"),
    [
        ("gemma4", [], "audio"),
        ("qwen3-omni", [], "code2wav"),
        ("qwen3-omni", ["--multimodal"], "talker|code2wav"),
    ],
)
def test_a_whole_part_that_the_config_calls_for_must_be_there(made, tmp_path, family, flags, part):
    model, checkpoint = made(family, *flags)
    lacking = without(model, tmp_path / "lacking", part)
    assert re.search(f"it lacks ({part})", cli.refusal(checkpoint, tmp_path / "no", "--config", lacking))
    report = cli.convert(checkpoint, tmp_path / "meant", "--config", lacking, "--allow", "base")
    assert any("it lacks" in warning for warning in report["warnings"])
    assert_same_weights(tmp_path / "meant", lacking)


def test_an_omni_that_has_only_its_talker_is_refused(made, tmp_path):
    model, checkpoint = made("qwen3-omni")
    lacking = without(model, tmp_path / "lacking", "visual|audio_tower")
    assert "vision tower" in cli.refusal(checkpoint, tmp_path / "no", "--config", lacking)


def test_a_tower_that_transformers_could_not_use_is_refused(made, tmp_path):
    def misplace(weights):
        weights |= {f"old.{name}": weights.pop(name) for name in list(weights) if "vision_tower" in name}

    def strip_scales(weights):
        name = next(name for name in weights if "patch_conv" in name)
        weights[name] = weights[name].astype("i1")

    model, checkpoint = made("mistral3")
    for word, change in {"it lacks vision_tower": misplace, "int8, and has no scales": strip_scales}.items():
        broken = edited(model, tmp_path / change.__name__, change)
        assert word in cli.refusal(checkpoint, tmp_path / "no", "--config", broken)


def test_a_size_in_a_users_rest_must_be_a_number(made, tmp_path):
    model, checkpoint = made("mistral3")
    rule = "{hf: vision_tower.ln_pre, weight: [outer.vision_config.hiden_size]}"
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        f"version: 1\nname: mine\nmodel_types: [mistral3]\ninclude: [mistral]\nrest: [{rule}]\n"
    )
    assert "mine.yaml:5" in cli.refusal(checkpoint, tmp_path / "no", "--config", model, "--recipe", recipe)


def test_a_kimi_that_transformers_saved_comes_back_whole_or_as_its_text_model(made, tmp_path):
    model, _ = made("kimi-k2.5")
    assert "language_model.model.blocks.0.input_layernorm.weight" in read_weights(model)
    cli.convert(model, tmp_path / "recorded")
    cli.convert(tmp_path / "recorded", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)
    cli.convert(tmp_path / "recorded", tmp_path / "text", "--text-only")
    for export in ("back", "text"):
        named_class.require_loads(tmp_path / export)


def test_a_talkers_experts_may_be_fused(made, tmp_path):
    def fuse(weights):
        for layer in range(2):
            experts = f"talker.model.layers.{layer}.mlp.experts"
            gate, up, down = (
                np.stack([weights.pop(f"{experts}.{i}.{name}_proj.weight") for i in range(3)])
                for name in ("gate", "up", "down")
            )
            weights |= {
                f"{experts}.gate_up_proj": np.concatenate([gate, up], 1),
                f"{experts}.down_proj": down,
            }

    model, checkpoint = made("qwen3-omni")
    fused = edited(model, tmp_path / "fused", fuse)
    cli.convert(checkpoint, tmp_path / "back", "--config", fused)
    assert_same_weights(tmp_path / "back", fused)
    named_class.require_loads(tmp_path / "back")
    check_tensors(fused, checkpoint, ["talker.model.layers.0.mlp.experts.down_proj"], tmp_path)


def test_a_prediction_layer_that_lacks_its_mark_is_noticed(made, tmp_path):
    model, checkpoint = made("glm5.3", "--drop", "*layers.6.*")
    lacking = without(model, tmp_path / "lacking", "6.enorm")
    assert "prediction" in cli.refusal(checkpoint, tmp_path / "no", "--config", lacking)


@pytest.mark.parametrize("family", ["deepseek4", "hy4", "weaver"])
def test_a_part_that_transformers_does_not_save_may_be_absent(made, tmp_path, family):
    model, checkpoint = made(family)
    lacking = without(model, tmp_path / "lacking", MODELS[family][1])
    cli.convert(checkpoint, tmp_path / "back", "--config", lacking)
    assert_same_weights(tmp_path / "back", lacking)


def test_a_prediction_layer_without_its_mark_is_not_taken_for_dspark(tmp_path):
    model = stream_models.make_model(tmp_path, stream_models.deepseek4())
    cli.convert(model, tmp_path / "maxtext", "--drop", "mtp.*")
    lacking = without(model, tmp_path / "lacking", "enorm")
    refusal = cli.refusal(unrecorded(tmp_path / "maxtext"), tmp_path / "no", "--config", lacking)
    assert "it lacks mtp.0.enorm.weight" in refusal


@pytest.mark.parametrize("family", ["deepseek4", "weaver"])
def test_a_truncated_original_stops_the_export_of_a_part_that_no_config_counts(made, tmp_path, family):
    model, checkpoint = made(family, *["--multimodal"] * (family == "weaver"))
    damaged = shutil.copytree(model, tmp_path / "damaged")
    shard = max(damaged.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    assert "the rest of the model cannot come" in cli.refusal(
        checkpoint, tmp_path / "no", "--config", damaged
    )


@pytest.mark.parametrize(
    ("family", "kept"), [("deepseek4", "ffn.experts"), ("hy4", "eh_proj"), ("weaver", "mlp_moe_gen")]
)
def test_a_few_tensors_of_a_part_do_not_pass_for_all_of_it(made, tmp_path, family, kept):
    model, checkpoint = made(family)
    lacking = without(model, tmp_path / "lacking", f"^(?!.*{kept}).*({MODELS[family][1]})")
    assert "it lacks" in cli.refusal(checkpoint, tmp_path / "no", "--config", lacking)


def test_an_export_without_draft_layers_turns_dspark_off(made, tmp_path):
    model, checkpoint = made("deepseek4")
    for flags, block_size in [([], 5), (["--text-only"], 0)]:
        cli.convert(checkpoint, back := tmp_path / str(block_size), "--config", model, *flags)
        assert json.loads((back / "config.json").read_text())["dspark_block_size"] == block_size
