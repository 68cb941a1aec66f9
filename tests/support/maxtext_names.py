"""Reads the names of MaxText's models from its source, so that any release or checkout can be read."""

import ast
import os
from pathlib import Path

import maxtext

INSTALLED = Path(maxtext.__file__).parent
# A checkout's src/maxtext, to see which of its models are new.
SOURCE = Path(os.environ.get("TENSORFERRY_MAXTEXT_SOURCE", INSTALLED))
TABLES = "checkpoint_conversion/utils/param_mapping.py"
TYPES = "configs/types.py"


def assigned(file, name):
    statements = ast.parse(file.read_text()).body
    return next(
        each.value
        for each in statements
        if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == name
    )


def table_of(source, name="PARAM_MAPPING"):
    return {key.value for key in assigned(source / TABLES, name).keys}


def models_of(source):
    """Those that it converts, those that it accepts as a model_name, and those that it has a file for."""
    accepted = ast.literal_eval(assigned(source / TYPES, "ModelName").slice)
    files = [*source.glob("configs/models/**/*.yml"), *source.glob("m3/models/*/configs/*.yml")]
    tables = table_of(source) | table_of(source, "DIFFUSERS_PARAM_MAPPING")
    return {*tables, *accepted, *(file.stem for file in files)} - {"default"}
