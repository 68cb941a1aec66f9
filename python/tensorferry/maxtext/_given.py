"""Finds the flags that the user has set, as opposed to the defaults that come with MaxText."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorferry._patch import find
from tensorferry.maxtext._arithmetic import Flags, configs_folder, dotted


def given_flags(file: str | None, arguments: Iterable[str], keywords: Mapping[str, Any]) -> Flags:
    omegaconf = find("omegaconf.OmegaConf")
    layers = [*(_files(Path(file)) if file else ()), omegaconf.from_cli(list(arguments)), dict(keywords)]
    variables = {name[2:].lower(): value for name, value in os.environ.items() if name.startswith("M_")}
    return dotted(omegaconf.to_container(omegaconf.merge(*layers))) | variables


def _files(file: Path) -> list[Any]:
    """Returns the contents of a config file and of its parents, the oldest first."""
    folder = configs_folder().resolve()
    # The defaults of DPO and distillation name a model and a tokenizer, which need not be the loaded one's.
    if file.resolve() == folder / "base.yml" or file.resolve().parent == folder / "post_train":
        return []
    content = find("omegaconf.OmegaConf").load(file)
    if not (parent := content.pop("base_config", None)):
        return [content]
    return [*_files(file.parent / parent if (file.parent / parent).is_file() else folder / parent), content]
