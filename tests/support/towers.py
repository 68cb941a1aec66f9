"""Whole multimodal models, and what transformers makes of an image with them."""

import copy

import peft
import torch

from support import named_class
from support.families import FAMILIES, QWEN3, qwen3_moe, qwen3_vl, qwen_tower
from support.forked import forked


def named(config, class_name, **fields):
    return copy.deepcopy(config) | dict(architectures=[class_name], **fields)


def gemma4():
    tower = dict(hidden_size=40, num_attention_heads=5, num_key_value_heads=5, head_dim=8, patch_size=2)
    tower |= dict(intermediate_size=26, num_hidden_layers=2, position_embedding_size=44, standardize=True)
    return named(
        FAMILIES["gemma4"],
        "Gemma4ForConditionalGeneration",
        vision_config=tower | dict(pooling_kernel_size=2),
    )


def llama4():
    tower = dict(hidden_size=24, num_attention_heads=3, intermediate_size=96, num_hidden_layers=2)
    tower |= dict(image_size=12, patch_size=3, rope_theta=10000)
    tower |= dict(projector_input_dim=34, projector_output_dim=34, vision_output_dim=34)
    return named(FAMILIES["llama4"], "Llama4ForConditionalGeneration", vision_config=tower)


def omni():
    vl = qwen3_vl("qwen3_omni_moe", qwen3_moe())
    audio = dict(d_model=20, encoder_attention_heads=2, encoder_ffn_dim=30, encoder_layers=2, output_dim=48)
    audio |= dict(num_mel_bins=12, downsample_hidden_size=6, n_window=50, n_window_infer=100)
    thinker = dict(text_config=vl["text_config"], vision_config=vl["vision_config"], audio_config=audio)
    config = dict(model_type="qwen3_omni_moe", thinker_config=thinker, torch_dtype="bfloat16")
    return named(config, "Qwen3OmniMoeForConditionalGeneration", enable_audio_output=False)


def weaver():
    config = qwen3_vl("qwen3_vl", QWEN3 | dict(tie_word_embeddings=False))
    return named(config, "Cosmos3OmniForConditionalGeneration", model_type="cosmos3_omni")


WHOLE = {"gemma4": gemma4(), "llama4": llama4(), "qwen3-omni": omni(), "weaver": weaver()}
WHOLE |= {
    "qwen3-vl": named(FAMILIES["qwen3-vl"], "Qwen3VLForConditionalGeneration"),
    "qwen3.5": named(FAMILIES["qwen3.5"], "Qwen3_5ForConditionalGeneration"),
    "qwen3.5-moe": named(
        FAMILIES["qwen3.5-moe"], "Qwen3_5MoeForConditionalGeneration", vision_config=qwen_tower()
    ),
}


def language_model(folder):
    model = named_class.load(folder)
    return getattr(model, "thinker", model)


@forked
@torch.no_grad()
def logits(folder, ids):
    return language_model(folder)(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()


@forked
@torch.no_grad()
def gemma4_features(folder, image, patch):
    """`image` is [height, width, colours]."""
    rows, columns = (size // patch for size in image.shape[:2])
    patches = torch.tensor(image).view(rows, patch, columns, patch, 3).transpose(1, 2)
    places = torch.tensor([[(x, y) for y in range(rows) for x in range(columns)]])
    model = named_class.load(folder).model
    tokens = model.vision_tower(patches.reshape(1, rows * columns, -1), places).last_hidden_state
    return model.embed_vision(tokens).numpy()


@forked
@torch.no_grad()
def llama4_features(folder, tiles):
    model = named_class.load(folder)
    return model.multi_modal_projector(model.vision_model(torch.tensor(tiles)).last_hidden_state).numpy()


def module_of(model, name):
    return next(module for path, module in model.named_modules() if path.endswith(f".{name}"))


@forked
@torch.no_grad()
def qwen_features(folder, patches, grid):
    """The image's tokens, and then those of each deepstack layer."""
    out = module_of(named_class.load(folder), "visual")(torch.tensor(patches), grid_thw=torch.tensor([grid]))
    return torch.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or ())]).numpy()


@forked
@torch.no_grad()
def audio_features(folder, spectrogram):
    tower = module_of(named_class.load(folder), "audio_tower")
    return tower(torch.tensor(spectrogram), torch.tensor([spectrogram.shape[1]])).last_hidden_state.numpy()


@forked
@torch.no_grad()
def answer(folder, patches, grid, image_token):
    """The logits of four tokens that Qwen3-VL generates after an image and three tokens of text."""
    model = named_class.load(folder)
    ids = torch.tensor([[5, *[image_token] * (len(patches) // 4), 7, 9]])
    inputs = dict(
        input_ids=ids, attention_mask=torch.ones_like(ids), mm_token_type_ids=(ids == image_token).int()
    )
    inputs |= dict(pixel_values=torch.tensor(patches), image_grid_thw=torch.tensor([grid]))
    wanted = dict(min_new_tokens=4, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    return torch.cat(model.generate(**inputs, **wanted, do_sample=False).logits).numpy()


@forked
@torch.no_grad()
def make_adapter(base, folder, ids):
    """Saves a random adapter of the text model's output projections, and returns its logits."""
    torch.manual_seed(0)
    whole = named_class.load(base)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["o_proj"])
    model = peft.get_peft_model(whole, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return getattr(whole, "thinker", whole)(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()
