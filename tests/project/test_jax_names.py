"""The package uses no name that the installed JAX has deprecated or removed.

At run time such a use is an error too, but JAX warns only once for each name, a subprocess has its own
filters, and some lines run only on an accelerator. So this reads the source.
"""

import ast
import importlib
import re
import types
import warnings

import pytest

from support.cli import ROOT


def jax_names(source):
    """Returns each dotted name that begins with `jax`, however it was imported."""
    tree, aliases = ast.parse(source), dict(jax="jax")
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            aliases |= {each.asname: each.name for each in node.names if each.asname}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    names = list(aliases.values())
    for node in ast.walk(tree):
        text = ast.unparse(node).replace("sys.modules['jax']", "jax") if type(node) is ast.Attribute else ""
        first, _, rest = text.partition(".")
        if first in aliases and re.fullmatch(r"[\w.]+", rest):
            names.append(f"{aliases[first]}.{rest}")
    return {name for name in names if name.startswith("jax.")}


def is_current(name):
    owner = importlib.import_module("jax")
    for part in name.split(".")[1:]:
        if not isinstance(owner, types.ModuleType):
            break
        if part in vars(owner).get("_deprecations", ()):
            return False
        try:
            if not hasattr(owner, part):
                importlib.import_module(f"{owner.__name__}.{part}")
        except ImportError:
            return False
        owner = getattr(owner, part)
    return True


def stale_names(source):
    return {name for name in jax_names(source) if not is_current(name)}


def test_every_name_of_jax_in_the_package_is_current():
    stale = {path.name: stale_names(path.read_text()) for path in (ROOT / "python").rglob("*.py")}
    assert {name: names for name, names in stale.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "jax.sharding.SingleDeviceSharding(device)",
        "from jax.sharding import SingleDeviceSharding",
        "import jax.sharding as places; places.SingleDeviceSharding",
        "sys.modules['jax'].sharding.SingleDeviceSharding",
        "jax.tree_map(abs, tree)",
    ],
)
def test_a_stale_name_is_found(source):
    assert len(stale_names(source)) == 1


def test_a_deprecation_is_an_error_only_in_the_package():
    def warn_in(module):
        warnings.warn_explicit("it is old", DeprecationWarning, "file.py", 1, module)

    warn_in("orbax.checkpoint")
    with pytest.raises(DeprecationWarning):
        warn_in("tensorferry._devices")
