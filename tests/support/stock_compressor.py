"""llm-compressor and compressed-tensors, as the makers and the readers of quantized models."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from compressed_tensors.quantization import QuantizationScheme
from llmcompressor import model_free_ptq
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from support import named_class, stock_transformers
from support.forked import forked
from support.weights import BF16, read_config, write_model

SCHEMES = ("FP8_BLOCK", "FP8_DYNAMIC", "W4A16", "NVFP4A16", "MXFP4A16")
KEPT = ("re:.*lm_head", "re:.*embed_tokens", "re:.*mlp.gate$")


@forked
def quantize(model, folder, scheme, ignore=KEPT):
    """`scheme` is a name, or the fields of a QuantizationScheme."""
    scheme = scheme if isinstance(scheme, str) else QuantizationScheme(**dict(targets=["Linear"]) | scheme)
    model_free_ptq(model, folder, scheme=scheme, ignore=list(ignore), max_workers=1, device="cpu")
    return folder


@forked
def dequantize(model, folder):
    """Writes the model's twin in bfloat16."""
    tensors = {}
    for file in model.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(file)
    plain = CompressedTensorsDequantizer(model).process(tensors)
    config = {key: value for key, value in read_config(model).items() if key != "quantization_config"}
    return write_model(
        folder, config, {name: each.float().numpy().astype(BF16) for name, each in plain.items()}
    )


@forked
def understood_config(model):
    """The quantization_config as compressed-tensors reads it, with all its defaults."""
    return json.loads(CompressedTensorsDequantizer(model).quant_config.model_dump_json(warnings=False))


@forked
@torch.no_grad()
def loaded_weights(folder):
    """The weights that transformers computes with, after its usual load. A missing tensor is an error."""
    model, found = stock_transformers.auto_class(read_config(folder)).from_pretrained(
        folder, dtype=torch.bfloat16, experts_implementation="eager", output_loading_info=True
    )
    assert not any(found.values()), found
    model(torch.tensor([[3, 4, 5]]), use_cache=False)  # compressed-tensors dequantizes at the first call.
    weights = {name: each for name, each in model.named_parameters() if "weight_" not in name.split(".")[-1]}
    return {name: np.asarray(each.float()) for name, each in weights.items()}


@forked
def answer(folder, question):
    """The greedy answer of the model as transformers loads it by default."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    turns = [dict(role="user", content=question)]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


@forked
def loading_problems(folder):
    """The tensors that the config's own class lacks or has no place for."""
    found = named_class.class_of(read_config(folder)).from_pretrained(folder, output_loading_info=True)[1]
    return {kind: sorted(names) for kind, names in found.items() if names}


@forked
def loading_problems_in_fp8(folder):
    """The same for `quant_method: fp8` as a GPU loads it, where the weights are not dequantized."""
    FineGrainedFP8HfQuantizer.validate_environment = lambda *args, **kwargs: None
    model_class = stock_transformers.auto_class(read_config(folder))
    found = model_class.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)[1]
    return {kind: sorted(names) for kind, names in found.items() if names}
