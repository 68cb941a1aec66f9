"""Stock Orbax, as the writer of inputs and the reader of outputs."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from support.forked import forked


def write(path, tree, save_args=None, **handler_options):
    """For use inside a forked function."""
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**handler_options))
    checkpointer.save(path, args=ocp.args.PyTreeSave(tree, save_args=save_args))
    return path


def read(item):
    """For use inside a forked function."""
    handler = ocp.PyTreeCheckpointHandler()
    on_host = jax.tree.map(
        lambda leaf: ocp.RestoreArgs(restore_type=np.ndarray if hasattr(leaf, "dtype") else None),
        handler.metadata(epath.Path(item)).tree,
    )
    return ocp.Checkpointer(handler).restore(item, args=ocp.args.PyTreeRestore(restore_args=on_host))


# save(path, tree, use_ocdbt=, use_zarr3=, use_compression=) writes one item; restore(item) reads one.
save = forked(write)
restore = forked(read)
