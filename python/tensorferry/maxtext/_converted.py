"""Gives MaxText's own loader, which reads only Orbax's format, a conversion of a Hugging Face model."""

import tensorferry
from tensorferry._errors import logger
from tensorferry._exchange import digest_of
from tensorferry._options import absolute
from tensorferry._process_group import new_channel, on_all_processes
from tensorferry.maxtext import _allow, _entry, _sources
from tensorferry.maxtext._plan import Plan


def serve_stock_loader(plan: Plan) -> None:
    """Changes load_parameters_path in the plan's config, if MaxText is about to read a safetensors model."""
    config, entry = plan.config, _entry.current
    if not (plan.for_stock_loader and plan.has_model and config.load_parameters_path):
        return
    if plan.is_resume and not (entry.is_tunix_trainer or entry.has_reference or entry.is_users):
        return
    source = _sources.of(config)
    checkpoint = _sources.opened(source["weights_path"])
    if not (checkpoint and checkpoint.is_safetensors):
        return
    layout = "scanned" if config.scan_layers else "unscanned"
    run = _sources.run_folder(plan.flags)
    # Jobs that have no run_name share that folder, and may load different weights.
    digest = digest_of(absolute(_sources.weights_path(plan.flags)))
    folder = f"{run}/converted/{plan.role}-{layout}-{digest[:8]}"
    logger.warning(
        "MaxText loads the weights itself (%s), from a conversion in %r", plan.for_stock_loader, folder
    )
    channel = new_channel()
    with on_all_processes(channel, begins_call=True):
        if not channel or channel.rank == 0:
            # An earlier conversion may be of other weights, so it is never used.
            tensorferry.convert(
                source["weights_path"],
                folder,
                to="maxtext",
                layout=layout,
                model=source["model"],
                multimodal=bool(plan.flags.get("use_multimodal")),
                zarr=3 if config.checkpoint_storage_use_zarr3 else 2,
                no_ocdbt=not config.checkpoint_storage_use_ocdbt,
                allow=sorted(_allow.words() & {"nan", "inexact"}),
                overwrite=True,
            )
    object.__setattr__(config, "load_parameters_path", f"{folder}/0/items")
