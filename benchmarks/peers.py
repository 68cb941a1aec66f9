"""The commands that tensorferry is measured against. Each syncs what it writes, as tensorferry does."""

import sys
from pathlib import Path

from benchmarks.measure import Command

# MaxText's defaults reach for accelerators, the Hub and Google Cloud.
OFFLINE = ("env", "JAX_PLATFORMS=cpu", "HF_HUB_OFFLINE=1", "DECOUPLE_GCLOUD=TRUE")
LOCAL = (
    "hardware=cpu",
    "skip_jax_distributed_system=True",
    "log_config=False",
    "jax_cache_dir=",
    "enable_tensorboard=False",
    "enable_goodput_recording=False",
    "monitor_goodput=False",
    "enable_gcp_goodput_metrics=False",
    "enable_gcp_step_deviation_metrics=False",
    "override_model_config=True",
)


def synced(output: Path, *command: object) -> Command:
    return ["sh", "-c", '"$@" && sync --file-system "$0"', output, *command]


def copy(source: Path, output: Path) -> Command:
    return synced(output, "cp", "--recursive", "--reflink=never", source, output)


def write(size: int, output: Path) -> Command:
    return [sys.executable, "-I", "-S", Path(__file__).with_name("write_bytes.py"), output, size]


def maxtext_converter(tool: str, hf: Path, output: Path, *flags: str) -> Command:
    """`tool` is to_maxtext or to_huggingface, and `hf` has Qwen3-0.6B's shapes."""
    script = (sys.executable, "-m", f"maxtext.checkpoint_conversion.{tool}")
    job = ("model_name=qwen3-0.6b", "scan_layers=True", f"base_output_directory={output}", *flags)
    return synced(output, *OFFLINE, *script, *LOCAL, *job, f"--hf_model_path={hf}")
