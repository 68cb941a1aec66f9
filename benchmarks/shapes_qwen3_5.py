"""The shapes of a model with a vision tower and a prediction layer."""

from typing import Any

from benchmarks.shapes import Model

HIDDEN, MLP, HEADS, KV_HEADS, HEAD, LINEAR_HEADS, LINEAR_HEAD = 2048, 6144, 8, 2, 256, 16, 128
WIDTH, TOWER_MLP, LAYERS, VOCABULARY = 1024, 4096, 24, 248_320


def add_layer(model: Model, layer: str, is_linear: bool) -> None:
    model.add(f"{layer}.input_layernorm.weight", HIDDEN)
    model.add(f"{layer}.post_attention_layernorm.weight", HIDDEN)
    values = LINEAR_HEADS * LINEAR_HEAD
    matrices = {"mlp.gate_proj": (MLP, HIDDEN), "mlp.up_proj": (MLP, HIDDEN), "mlp.down_proj": (HIDDEN, MLP)}
    if is_linear:
        inputs = dict(qkv=3 * values, z=values, a=LINEAR_HEADS, b=LINEAR_HEADS)
        matrices |= {f"linear_attn.in_proj_{name}": (rows, HIDDEN) for name, rows in inputs.items()}
        matrices["linear_attn.out_proj"] = (HIDDEN, values)
        model.add(f"{layer}.linear_attn.conv1d.weight", 3 * values, 1, 4)
        model.add(f"{layer}.linear_attn.dt_bias", LINEAR_HEADS)
        model.add(f"{layer}.linear_attn.A_log", LINEAR_HEADS, dtype="F32")
        model.add(f"{layer}.linear_attn.norm.weight", LINEAR_HEAD, dtype="F32")
    else:
        inputs = dict(q=2 * HEADS * HEAD, k=KV_HEADS * HEAD, v=KV_HEADS * HEAD)
        matrices |= {f"self_attn.{name}_proj": (rows, HIDDEN) for name, rows in inputs.items()}
        matrices["self_attn.o_proj"] = (HIDDEN, HEADS * HEAD)
        model.add(f"{layer}.self_attn.q_norm.weight", HEAD)
        model.add(f"{layer}.self_attn.k_norm.weight", HEAD)
    for name, shape in matrices.items():
        model.add_linear(f"{layer}.{name}", *shape)


def add_tower(model: Model) -> None:
    modules: dict[str, tuple[int, ...]] = {"patch_embed.proj": (WIDTH, 3, 2, 16, 16), "merger.norm": (WIDTH,)}
    modules |= {"merger.linear_fc1": (4 * WIDTH, 4 * WIDTH), "merger.linear_fc2": (HIDDEN, 4 * WIDTH)}
    block = {
        "norm1": (WIDTH,),
        "norm2": (WIDTH,),
        "attn.qkv": (3 * WIDTH, WIDTH),
        "attn.proj": (WIDTH, WIDTH),
    }
    block |= {"mlp.linear_fc1": (TOWER_MLP, WIDTH), "mlp.linear_fc2": (WIDTH, TOWER_MLP)}
    modules |= {f"blocks.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    model.add("model.visual.pos_embed.weight", 2304, WIDTH)
    for name, shape in modules.items():
        model.add(f"model.visual.{name}.weight", *shape)
        model.add(f"model.visual.{name}.bias", shape[0])


def qwen3_5() -> Model:
    """A dense Qwen3.5 of 2.3 billion weights, or 4.5 GB."""
    text: dict[str, Any] = dict(model_type="qwen3_5_text", vocab_size=VOCABULARY, mtp_num_hidden_layers=1)
    text |= dict(hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=LAYERS, head_dim=HEAD)
    text |= dict(num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, tie_word_embeddings=True)
    text |= dict(linear_num_key_heads=LINEAR_HEADS, linear_num_value_heads=LINEAR_HEADS)
    text |= dict(linear_key_head_dim=LINEAR_HEAD, linear_value_head_dim=LINEAR_HEAD, dtype="bfloat16")
    tower = dict(depth=LAYERS, hidden_size=WIDTH, intermediate_size=TOWER_MLP, out_hidden_size=HIDDEN)
    config = dict(model_type="qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"])
    model = Model(config | dict(text_config=text, vision_config=tower, tie_word_embeddings=True), {})
    model.add("model.language_model.embed_tokens.weight", VOCABULARY, HIDDEN)
    model.add("model.language_model.norm.weight", HIDDEN)
    for i in range(LAYERS):
        add_layer(model, f"model.language_model.layers.{i}", is_linear=i % 4 != 3)
    add_tower(model)
    add_layer(model, "mtp.layers.0", is_linear=False)
    model.add_linear("mtp.fc", HIDDEN, 2 * HIDDEN)
    return model
