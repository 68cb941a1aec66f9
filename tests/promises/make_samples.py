"""Writes this release's folder of samples. README.md says when."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import qwix

import tensorferry
from support import cli
from support.families import LLAMA3_SCALING, decoder
from support.forked import forked
from support.weights import BF16, digests, edited, flatten, nest, write_model, write_weights

RECIPE = """\
version: 1
name: mine
model_types: [mine]
include: [blocks/decoder, blocks/norms]
let:
  shrink: 1 / sqrt(head_dim)
tensors:
  - hf: model.layers.{layer}
    tensors:
      - hf: self_attn.q_proj.weight
        maxtext: self_attention/query/kernel
        axes: (heads head_dim) embed -> embed heads head_dim
        scale: shrink
      - hf: self_attn.kv_proj.weight
        maxtext: [self_attention/key/kernel, self_attention/value/kernel]
        axes: (kv_heads head_dim + kv_heads head_dim) embed
          -> embed kv_heads head_dim, embed kv_heads head_dim
      - hf: self_attn.o_proj.weight
        maxtext: self_attention/out/kernel
        axes: embed (heads head_dim) -> heads head_dim embed
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}
arguments:
  decoder_block: 'llama2'
"""

rng = np.random.default_rng(0)


def per_layer(shapes, prefix="model"):
    return {f"{prefix}.layers.{i}.{name}.weight": shape for i in range(2) for name, shape in shapes.items()}


def drawn(shapes):
    return {name: rng.normal(0, 0.3, shape).astype(BF16) for name, shape in shapes.items()}


def model(name, keys_and_values, **fields):
    layer = {"self_attn.q_proj": (8, 8), "self_attn.o_proj": (8, 8), "mlp.down_proj": (8, 12)}
    layer |= {"mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8), "input_layernorm": 8}
    shapes = per_layer(layer | keys_and_values | {"post_attention_layernorm": 8})
    weights = drawn(shapes | {"model.embed_tokens.weight": (16, 8), "model.norm.weight": 8})
    config = decoder(name, 8, 2, 1, 12, 2, vocab_size=16, tie_word_embeddings=True, **fields)
    write_model(Path(name), config, weights)
    return dict(config=config, weights=digests(weights))


def adapter():
    shapes = {"self_attn.q_proj.lora_A": (2, 8), "self_attn.q_proj.lora_B": (8, 2)}
    factors = drawn(per_layer(shapes, "base_model.model.model"))
    Path("lora").mkdir()
    write_weights(Path("lora/adapter_model.safetensors"), factors)
    config = dict(peft_type="LORA", r=2, lora_alpha=6, target_modules=["q_proj"])
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    return dict(weights=digests(factors))


def run(folder):
    with tensorferry.CheckpointManager(folder) as manager:
        for step in (1, 2):
            state = dict(
                params=dict(w=np.arange(6, dtype=BF16).reshape(2, 3) * step), step=step, name="ferry"
            )
            state |= dict(opt_state=[None, np.float32([0.5, step])], key=jax.random.key(step))
            iterator = SimpleNamespace(get_state=lambda step=step: dict(next_index=4 * step))
            manager.save(step, state, iterator=iterator, metadata=dict(loss=1 / step))


def run_of_two_items(folder):
    with tensorferry.CheckpointManager(folder, item="model_params", ocdbt=False) as manager:
        manager.save(1, dict(w=np.float32([1, 2]), optimizer_state=dict(mu=np.float32([3]))))


@forked
def hooked_run(folder):
    """Orbax has made the step, and the item's sidecar lists none of its files."""
    import orbax.checkpoint as ocp

    tensorferry.orbax.install()
    with ocp.CheckpointManager(folder.absolute()) as manager:
        state = dict(w=jax.numpy.arange(6, dtype=BF16), key=jax.random.key(1), name="ferry")
        manager.save(1, args=ocp.args.PyTreeSave(state), custom_metadata=dict(loss=0.5))


def load_for_tuning(samples, **sources):
    """As a job would whose model is the samples' Llama with their adapter."""
    weights = flatten(tensorferry.restore(samples / "maxtext"))
    for name, factor in flatten(tensorferry.restore(samples / "adapter")).items():
        weights["params/params/" + name.removesuffix("/value")] = factor
    rule = qwix.LoraRule(module_path=".*query", rank=2, alpha=6)
    return tensorferry.load_state(nest(weights), lora=rule, **sources)


def adapter_run(samples, name="adapter-run"):
    """It records its base by sums, which a later release must work out alike."""
    loaded = load_for_tuning(samples, weights_path=samples / "maxtext")
    with tensorferry.CheckpointManager(samples / name) as manager:
        manager.save(1, loaded.state, lora=loaded.lora)


def launcher_run(samples):
    """It records its model, which has another rotary base than the one that it started from."""
    from support import launched

    with tempfile.TemporaryDirectory() as scratch:
        flags = dict(load_parameters_path=samples / "maxtext", rope_max_timescale=777, opt_type="sgd")
        shutil.copytree(
            launched.run(launched.TRAIN, Path(scratch), steps=1, **flags).checkpoints,
            samples / "launcher-run",
        )


def with_original(samples):
    """The conversion knows the tower that it lacks by a fingerprint, which a later release must repeat."""
    model("mistral", {"self_attn.k_proj": (4, 8), "self_attn.v_proj": (4, 8)})
    tower = drawn({"vision_tower.patch_conv.weight": (130, 130), "vision_tower.ln_pre.weight": 4})
    edited(Path("mistral"), samples / "original", lambda weights: weights.update(tower))
    cli.convert(shutil.copytree(samples / "original", "original"), samples / "with-original")


def make(to):
    keys_and_values = {"self_attn.k_proj": (4, 8), "self_attn.v_proj": (4, 8)}
    sources = dict(llama=model("llama", keys_and_values, rope_scaling=LLAMA3_SCALING), lora=adapter())
    sources["mine"] = model("mine", {"self_attn.kv_proj": (8, 8)})
    (to / "sources.json").write_text(json.dumps(sources) + "\n")
    (to / "mine.yaml").write_text(RECIPE)

    cli.convert("llama", to / "maxtext")
    cli.convert("llama", to / "planes", "--compress", "planes")
    cli.convert(to / "maxtext", to / "safetensors")
    cli.convert("mine", to / "with-recipe", "--recipe", to / "mine.yaml")
    cli.convert("lora", to / "adapter", "--config", "llama", "--quantize", "nf4:4")
    hooked_run(to / "hooked-run")
    run(to / "run")
    run_of_two_items(to / "two-items")
    adapter_run(to)
    adapter_run(to, "ordered-adapter-run")
    launcher_run(to)
    with_original(to)
    # As on a disk that fills up after the weights, and before their metadata.
    cli.error("convert", "llama", to / "unfinished", "--resume", under=("prlimit", "--fsize=3000"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("samples").mkdir()
        make(Path("samples"))
        shutil.copytree("samples", cli.ROOT / "tests/promises" / tensorferry.__version__)
