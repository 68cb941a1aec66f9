"""The docs' commands that start MaxText's trainers, on the tiny samples."""

from pathlib import Path

import maxtext.trainers.post_train.sft.train_sft  # noqa: F401  Imported once, for all children.
import pytest

from support import cli, launched, pages
from support.forked import forked
from support.page_samples import samples  # noqa: F401  A fixture.

WITH_RUNS = [page for page in pages.PAGES if pages.TRAINER in page.read_text()]


@pytest.mark.full
@pytest.mark.parametrize("page", WITH_RUNS, ids=lambda page: page.stem)
def test_the_documented_runs_train_and_save(page, samples, grain, tmp_path):  # noqa: F811
    sizes = launched.flags_of(cli.convert(samples("Qwen3-4B"), tmp_path / "sizes", "--dry-run"))

    def train(words):
        entry, *rest = words[words.index("tensorferry.maxtext") + 1 :]
        given = dict(word.split("=", 1) for word in rest)
        output = Path(given.pop("base_output_directory", "out")).absolute()
        assert output.is_relative_to(Path.cwd())
        data = grain | (launched.preference_data(tmp_path) if entry == launched.DPO else {})
        flags = sizes | data | dict(use_sft=False, steps=2) | given
        done = launched.run(entry, output, **flags)
        assert len(done.losses) == 2
        assert any((output / flags.get("run_name", "run") / "checkpoints").iterdir())

    forked(pages.run)(
        [block for block in pages.blocks(page) if block.language == "sh"], tmp_path, samples, train
    )
