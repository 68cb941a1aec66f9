"""The rows for convert --average."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import Command, remove, run

MODEL = "0.6B"
STEPS = 8
ROOT = Path(__file__).resolve().parents[1]


def mean_of_steps(bench: Bench) -> Iterator[Row]:
    """`check` reads a step with all threads, verifies its checksums, and writes nothing."""
    steps = bench.inputs.run_of(MODEL, STEPS)
    reading = ["sh", "-ec", 'for step in "$1"/*; do "$0" check "$step"; done', bench.inputs.program, steps]
    mean = bench.convert(steps, "--average", f"last:{STEPS}")
    job = f"{MODEL}, the mean of {STEPS} steps to Hugging Face"
    yield bench.versus(job, mean, "reading them", reading, 1.2, memory_bound(MODEL, copies=STEPS))
    remove(steps)


def mergekit(bench: Bench, models: list[Path]) -> Command:
    """Its pins conflict with the other oracles', so it is installed apart, and without its dependencies."""
    packages = run([ROOT / "scripts/install-overlay.sh", "mergekit"]).strip()
    parts = [dict(model=str(model), parameters=dict(weight=1)) for model in models]
    settings = bench.inputs.folder / "mergekit.yaml"
    settings.write_text(json.dumps(dict(merge_method="linear", dtype="bfloat16", models=parts)))
    script = f"PYTHONPATH={packages}", sys.executable, "-m", "mergekit.scripts.run_yaml"
    return peers.synced(bench.output, *peers.OFFLINE, *script, settings, bench.output, "--no-copy-tokenizer")


def named_copy(model: Path, copy: Path) -> Path:
    """mergekit needs the config to name the model's class."""
    shutil.copytree(model, copy, dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | dict(architectures=["Qwen3ForCausalLM"])))
    return copy


def against_mergekit(bench: Bench) -> Iterator[Row]:
    """mergekit reads only Hugging Face folders, so it gets the two steps in that form."""
    steps = bench.inputs.run_of(MODEL, 2)
    models = [named_copy(bench.inputs.hf(MODEL), bench.inputs.folder / f"{MODEL}-{step}") for step in (0, 1)]
    mean, peer = bench.convert(steps, "--average", "last:2"), mergekit(bench, models)
    job = f"{MODEL}, the mean of 2 steps to Hugging Face"
    yield bench.versus(job, mean, "mergekit", peer, 0.1, memory_bound(MODEL, copies=2))
    for folder in (steps, *models):
        remove(folder)


GROUPS: Groups = {"average": mean_of_steps, "average-mergekit": against_mergekit}
