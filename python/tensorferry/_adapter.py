"""Finds the leaves of a state that belong to an adapter, and builds the record that is stored with them."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorferry import _core
from tensorferry._arrays import described, type_of
from tensorferry._errors import FIXES, Error, MismatchError
from tensorferry._fingerprint import differing_kinds, sums_of
from tensorferry._linen import gaps, in_adapter_layout, in_linen_layout, recomputed, training_state
from tensorferry._tree import Leaf

# MaxText's `custom_metadata.lora`, and `base`.
Record: TypeAlias = dict[str, Any]

CHANGES = ("alpha", "base", "quantization")
# qwix's name. MaxText has no such flag, and it is recorded only where it is not the default.
CALIBRATION = "weight_calibration_method"


def uses_of(leaves: list[Leaf]) -> list[str]:
    """Classifies the leaves in the extension. Their Linen paths convey what NNX shows only by class."""
    linen = in_linen_layout(leaves)[: len(leaves)]
    uses, passing = described((leaf.path, type_of(leaf)) for leaf in linen).uses(), recomputed(leaves)
    return ["other" if index in passing else use for index, use in enumerate(uses)]


def stored_uses(checkpoint: _core.Checkpoint) -> set[str]:
    return {use for use, (*_, dtype, _) in zip(checkpoint.uses(), checkpoint.leaves(), strict=True) if dtype}


def adapter_of(tree: Any) -> list[Leaf]:
    """Returns the leaves that training an adapter changes, under their stored paths."""
    leaves = training_state(tree)
    uses = uses_of(leaves)
    if "factor" not in uses:
        raise Error("lora is given, but the tree has no adapter: no weight's name ends in lora_a or lora_b")
    kept = [leaf for leaf, use in zip(leaves, uses, strict=True) if use != "weight"]
    kept = in_adapter_layout(in_linen_layout(kept))
    return kept + gaps(kept)


def with_record(metadata: Mapping[str, Any] | None, record: Mapping[str, Any] | None) -> Record:
    return dict(metadata or {}) | ({} if record is None else {"lora": dict(record)})


def record_of(rule: Any) -> Record:
    """Returns the record of a qwix.LoraRule, or a copy of `rule` if it is a record already."""
    if isinstance(rule, Mapping) and rule.keys() >= {"lora_rank", "lora_alpha"}:
        return dict(rule)
    if not all(hasattr(rule, name) for name in ("rank", "alpha", "module_path", "weight_qtype", "tile_size")):
        raise TypeError(f"lora is a qwix.LoraRule, not a {type(rule).__name__}")
    qtype = rule.weight_qtype
    method = getattr(rule, CALIBRATION, "absmax")
    unusual = {} if qtype is None or method == "absmax" else {CALIBRATION: method}
    return unusual | dict(
        enable_lora=True,
        lora_rank=int(rule.rank),
        lora_alpha=float(rule.alpha),
        lora_module_path=rule.module_path,
        lora_weight_qtype=qtype if isinstance(qtype, str | None) else np.dtype(qtype).name,
        lora_tile_size=(qtype is not None and rule.tile_size) or None,
    )


def record_in(metadata: str | Mapping[str, Any]) -> Record:
    """Returns the adapter's record, or an empty dict if there is none."""
    record = (json.loads(metadata) if isinstance(metadata, str) else metadata).get("lora")
    return record if isinstance(record, dict) else {}


def require_same(path: str, stored: Record, now: Record, allowed: Collection[str]) -> list[str]:
    """Compares what both records state, and returns notes on the changes that are allowed."""
    if stored.get("lora_rank") and now.get("lora_rank") not in (None, stored["lora_rank"]):
        raise MismatchError(
            f"the adapter in {path!r} has rank {stored['lora_rank']!r}, and this run has {now['lora_rank']}",
            fix=f"set the rank to {stored['lora_rank']!r}, or start a run in another folder",
        )
    changes = dict(_differences(stored, now))
    refused = [name for name in changes if name not in allowed]
    if refused:
        lines = "".join(f"\n  {changes[name]}" for name in refused)
        raise MismatchError(
            f"the adapter in {path!r} was trained with other settings:\n{lines}",
            fix=FIXES["allow"].format(names=refused, words=",".join(refused)),
        )
    return [f"changed, as allowed: {text}" for text in changes.values()]


def _differences(stored: Record, now: Record) -> Iterable[tuple[str, str]]:
    both = stored.keys() & now.keys()
    if "lora_alpha" in both and stored["lora_alpha"] != now["lora_alpha"]:
        yield "alpha", f"its alpha is {stored['lora_alpha']!r}, and this run's is {now['lora_alpha']!r}"
    if "lora_weight_qtype" in both and _quantization(stored) != _quantization(now):
        yield "quantization", f"its base was {_quantization(stored)}, and this run's is {_quantization(now)}"
    if differing := differing_kinds(stored.get("base"), now.get("base")):
        origins = f"its base {_origin(stored)} has other weights than this run's {_origin(now)}"
        yield "base", f"{origins}: {differing} differ"


def sums_in(record: Record) -> dict[str, str]:
    return sums_of(record.get("base"), "sums")


def _origin(record: Record) -> str:
    path = record["base"].get("path")
    return f"({path!r})" if path else "(read from no checkpoint)"


def _quantization(record: Record) -> str:
    qtype, tile = record["lora_weight_qtype"], record.get("lora_tile_size")
    if not qtype:
        return "not quantized"
    tiles = f" in tiles of {tile!r}" if tile else ""
    return f"{qtype!r}{tiles}" + (f" by {record[CALIBRATION]!r}" if CALIBRATION in record else "")
