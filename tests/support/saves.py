"""Small checkpoints that tell which save they are from, and the contents of folders."""

import numpy as np

import tensorferry


def tree(value):
    return dict(a=np.full(5000, value, np.float32), b=np.full(3, value, np.float32))


def saved(path, value, **options):
    tensorferry.save(path, tree(value), **options)
    return path


def value_at(path, **options):
    """The one value of all the checkpoint's elements."""
    (value,) = np.unique(np.concatenate(list(tensorferry.restore(path, **options).values())))
    return value


def save_steps(run, steps, **options):
    with tensorferry.CheckpointManager(run, **options) as manager:
        for step in steps:
            manager.save(step, tree(step))
    return run


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())
