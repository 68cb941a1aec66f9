"""MaxText checkpoints as other trainers and older releases wrote them, made with stock Orbax."""

from support import cli, stock_orbax
from support.weights import flatten, nest

WEIGHTS = "params/params/"


def imported(model, folder, layout="scanned"):
    """The item that converting a Hugging Face model writes."""
    cli.convert(model, folder, "--layout", layout)
    return folder / "0/items"


def leaves(item):
    """Every leaf as stock Orbax reads it, by its keys joined with a slash."""
    return flatten(stock_orbax.restore(item))


def save(item, named_leaves, rename=lambda name: name, **options):
    """Writes the leaves under new names, with no config beside them. A name of None drops the leaf."""
    renamed = {rename(name): leaf for name, leaf in named_leaves.items() if rename(name)}
    return stock_orbax.save(item, nest(renamed), **options)


def wrapped(root, tail=""):
    """A `rename` that keeps only the weights, and puts them under `root`."""
    return lambda name: name.startswith(WEIGHTS) and root + name.removeprefix(WEIGHTS) + tail


def weight_digests(checkpoint):
    return {name: digest for name, digest in cli.digests(checkpoint).items() if name.startswith("params/")}
