"""Merging a LoRA adapter. Run as a module, it is the peer: PEFT's load, merge_and_unload and save."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers, shapes
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.generate import write_model, write_shard
from benchmarks.inputs import MODELS

RANK = 16
BUDGET_MIB = 256


def write_adapter(folder: Path, model: shapes.Model) -> None:
    """Factors in float32, as PEFT saves them, for every projection."""
    adapter, targets = shapes.Model({}, {}), set()
    for name, (_, shape) in model.tensors.items():
        if name.endswith("_proj.weight"):
            module = name.removesuffix(".weight")
            targets.add(module.rpartition(".")[2])
            adapter.add(f"base_model.model.{module}.lora_A.weight", RANK, shape[1], dtype="F32")
            adapter.add(f"base_model.model.{module}.lora_B.weight", shape[0], RANK, dtype="F32")
    folder.mkdir()
    write_shard(folder / "adapter_model.safetensors", adapter, list(adapter.tensors), sparse=False)
    config = dict(peft_type="LORA", r=RANK, lora_alpha=2 * RANK, target_modules=sorted(targets))
    (folder / "adapter_config.json").write_text(json.dumps(config))


def adapter_for(bench: Bench, name: str, model: shapes.Model) -> Path:
    return bench.inputs.cached(f"{name}-adapter", lambda path: write_adapter(path, model))


def against_copy(bench: Bench) -> Iterator[Row]:
    base, adapter = bench.inputs.hf("4B"), adapter_for(bench, "4B", MODELS["4B"][0]())
    merge = ("--adapter", str(adapter), "--to", "hf", "--memory", f"{BUDGET_MIB}MiB")
    plain, quantized, copy = bench.race(
        bench.convert(base, *merge),
        bench.convert(base, *merge, "--quantize", "nf4:64"),
        peers.copy(base, bench.output),
    )
    for job, ours, limit in (("4B, merge rank 16", plain, 1.5), ("4B, merge onto nf4:64", quantized, 2.5)):
        yield Row(f"{job}, {BUDGET_MIB} MiB", ours, "cp + sync", copy, limit, memory_bound("4B", BUDGET_MIB))


def against_peft(bench: Bench) -> Iterator[Row]:
    model = shapes.dense("qwen3", 2048, 6144, 28, 16, tie_word_embeddings=True)
    base = bench.inputs.cached("1.7B", lambda path: write_model(path, model))
    adapter = adapter_for(bench, "1.7B", model)
    ours = bench.convert(base, "--adapter", str(adapter), "--to", "hf")
    script = (*peers.OFFLINE, sys.executable, "-m", "benchmarks.adapters", base, adapter, bench.output)
    yield bench.versus("1.7B, merge rank 16", ours, "PEFT", peers.synced(bench.output, *script), 0.2)


def merge_with_peft(base: str, adapter: str, output: str) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(output)


GROUPS: Groups = {"4B-merge": against_copy, "1.7B-peft": against_peft}

if __name__ == "__main__":
    merge_with_peft(*sys.argv[1:])
