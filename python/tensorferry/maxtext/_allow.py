"""Reads what the user allows, from environment variables: MaxText refuses flags that it does not know."""

import os
import re
from collections.abc import Collection

from tensorferry._adapter import CHANGES
from tensorferry._errors import Error

VARIABLE = "TENSORFERRY_ALLOW"
LORA_VARIABLE = "TENSORFERRY_LORA_ALLOW"
WORDS = ("model", "nan", "base", "mismatch", "inexact")


def _listed(variable: str, known: Collection[str]) -> set[str]:
    found = set(re.findall(r"[^,\s]+", os.environ.get(variable, "")))
    if not found <= set(known):
        raise Error(f"{variable} is a list from {','.join(known)}, not {os.environ[variable]!r}")
    return found


def words() -> set[str]:
    return _listed(VARIABLE, WORDS)


def lora_changes() -> set[str]:
    return _listed(LORA_VARIABLE, CHANGES) | (words() & {"base"})
