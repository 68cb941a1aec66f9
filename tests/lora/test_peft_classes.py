"""An exported adapter acts on the class that the base's config names."""

import numpy as np
import pytest

from support import cli, named_class, rewrite
from support.conditions import full
from support.families import FAMILIES, TOKENS
from support.launcher_models import MISTRAL_SMALL, changed

LLAMA4_TOWER = dict(hidden_size=32, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
LLAMA4_TOWER |= dict(image_size=56, projector_input_dim=32, projector_output_dim=32, vision_output_dim=32)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=48)
LLAMA4 = changed("llama4", num_hidden_layers=4) | dict(vision_config=LLAMA4_TOWER)
QWEN3_5 = FAMILIES["qwen3.5-moe"] | dict(vision_config=QWEN_TOWER)
CONFIGS = {
    "Llama4ForConditionalGeneration": LLAMA4,
    "Llama4ForCausalLM": LLAMA4["text_config"],
    "Qwen3_5MoeForConditionalGeneration": QWEN3_5,
    "Qwen3_5MoeForCausalLM": QWEN3_5["text_config"],
    "Mistral3ForConditionalGeneration": MISTRAL_SMALL | dict(tie_word_embeddings=False),
    "Gemma3ForConditionalGeneration": FAMILIES["gemma3-vision"],
    "Gemma3ForCausalLM": FAMILIES["gemma3"],
    "Gemma4ForConditionalGeneration": FAMILIES["gemma4"],
}
QUICK = ("Llama4ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")


@pytest.mark.parametrize("name", [name if name in QUICK else full(name) for name in CONFIGS])
def test_peft_applies_the_export_of_a_runs_adapter(tmp_path, name):
    base = named_class.make_model(tmp_path / "base", CONFIGS[name] | dict(architectures=[name]))
    expected = named_class.make_adapter(base, tmp_path / "adapter", TOKENS)
    assert np.abs(expected - named_class.logits(base, TOKENS)).max() > 0.01

    # Saved again by Orbax, it has no record of the names that it came with.
    cli.convert(tmp_path / "adapter", tmp_path / "recorded", "--config", base)
    rewrite.save(tmp_path / "run", rewrite.leaves(tmp_path / "recorded/0/items"))
    cli.convert(tmp_path / "run", tmp_path / "export", "--config", base, "--lora-alpha", 8)
    logits = named_class.logits(base, TOKENS, tmp_path / "export")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
