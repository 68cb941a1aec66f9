"""The checkpoints that the rows read. Each is made on first use and kept in the work folder."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import shapes, shapes_deepseek4, shapes_qwen3_5
from benchmarks.generate import write_model
from benchmarks.measure import remove, run

# name -> (shapes, shards)
MODELS: dict[str, tuple[Callable[[], shapes.Model], int]] = {
    "0.6B": (lambda: shapes.dense("qwen3", 1024, 3072, 28, 16, tie_word_embeddings=True), 1),
    "4B": (lambda: shapes.dense("qwen3", 2560, 9728, 36, 32, tie_word_embeddings=True), 3),
    "MoE": (lambda: shapes.qwen3_moe(layers=3), 3),
    "FP8": (lambda: shapes.deepseek3_fp8(2048, 8192, 4, 1, 16, experts=64, width=1024, vocab=32_000), 2),
    "MXFP4": (lambda: shapes.gpt_oss_mxfp4(layers=2, vocab=32_000), 1),
    "10000-tensors": (lambda: shapes.small_tensors(10_000), 1),
    "100000-tensors": (lambda: shapes.small_tensors(100_000), 1),
    "0.37GB": (lambda: shapes.dense("qwen3", 256, 6144, 28, 16, vocab_size=16_000), 1),
    "3.7GB": (lambda: shapes.dense("qwen3", 2560, 6144, 28, 16, vocab_size=16_000), 1),
    "10-layer-MoE": (lambda: shapes.qwen3_moe(10, vocab=1024, hidden=32, width=32, experts=330), 1),
    "100-layer-MoE": (lambda: shapes.qwen3_moe(100, vocab=1024, hidden=32, width=32, experts=330), 1),
    "671B-sparse": (shapes.deepseek3_fp8, 163),
    "Qwen3.5": (shapes_qwen3_5.qwen3_5, 2),
    "DeepSeek-V4": (shapes_deepseek4.deepseek4_4gb, 2),
    "1.6T-sparse": (shapes_deepseek4.deepseek4_1600b, 64),
}


@dataclass
class Inputs:
    program: Path
    folder: Path

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        path, unfinished = self.folder / name, self.folder / f"{name}.unfinished"
        if not path.exists():
            print(f"making {path}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            remove(unfinished)
            make(unfinished)
            unfinished.rename(path)
        return path

    def hf(self, model: str) -> Path:
        make, shards = MODELS[model]
        return self.cached(model, lambda path: write_model(path, make(), shards, model.endswith("sparse")))

    def converted(self, model: str, to: str = "maxtext") -> Path:
        """Our own output, made afresh so that it follows the program. The caller removes it."""
        path = self.folder / f"{model}-{to}"
        run([self.program, "convert", self.hf(model), path, "--to", to, "--overwrite"])
        return path

    def run_of(self, model: str, steps: int) -> Path:
        """A run whose steps are copies of the converted model. The caller removes it."""
        path, step = self.folder / f"{model}-run", self.converted(model)
        remove(path)
        for number in range(steps):
            shutil.copytree(step / "0", path / str(number))
        remove(step)
        return path

    def in_zstd_frames(self, model: str) -> Path:
        def make(path: Path) -> None:
            ours = self.converted(model)
            run([sys.executable, "-m", "benchmarks.rechunk", ours / "0/items", path / "0/items"])
            remove(ours)

        return self.cached(f"{model}-zstd-frames", make)
