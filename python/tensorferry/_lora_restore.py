"""Restores the state of a LoRA run, whose adapter and base come from two checkpoints."""

from collections.abc import Collection
from typing import Any

from tensorferry import _core
from tensorferry._adapter import (
    CALIBRATION,
    Record,
    record_in,
    record_of,
    require_same,
    stored_uses,
    sums_in,
    uses_of,
)
from tensorferry._errors import FIXES, Error, MismatchError, Routine
from tensorferry._fingerprint import Fingerprint, base_record
from tensorferry._initial import completed
from tensorferry._process_group import Channel, on_all_processes
from tensorferry._quantized import Quantized, quantized_in
from tensorferry._restore import RestoreRequest, Restoring
from tensorferry._tree import is_abstract, name_of


class LoraRestore:
    def __init__(self, request: RestoreRequest, rule: Any, allowed: Collection[str]) -> None:
        self._leaves = request.leaves
        self._uses = uses_of(self._leaves)
        self._request, self._allowed = request, allowed
        self._values: dict[int, Any] = {}
        weights = self._indices("weight")
        quantized = quantized_in(self._leaves, weights)
        parts = {index for array in quantized for index in array.parts}
        plain = [self._leaves[index] for index in weights if index not in parts]
        stored = [self._leaves[index] for index in weights]
        self._sums = Fingerprint(stored, plain + [array.weight for array in quantized])
        self._summed: set[int] = set()
        self._adapter: _core.Checkpoint | None = None
        self._base: _core.Checkpoint | None = None
        self.record: Record = {} if rule is None else record_of(rule)
        self.notes: list[str] = []
        if self.record:
            self._require_record_is_true()

    @property
    def lacks_base(self) -> bool:
        return any(index not in self._values for index in self._indices("weight", "variable"))

    @property
    def is_scanned(self) -> bool:
        return any(len(self._leaves[index].value.shape) > 2 for index in self._indices("factor"))

    def read_adapter(
        self, checkpoint: _core.Checkpoint, weights_only: bool
    ) -> tuple[dict[int, Any], list[str]]:
        """Works like `RestoreRequest.read` on the adapter's checkpoint, which may hold the full state."""
        stored = stored_uses(checkpoint)
        if "factor" not in stored:
            raise MismatchError(
                f"{checkpoint.path!r} holds no adapter, and the target has one", fix=FIXES["new_adapter"]
            )
        record = record_in(checkpoint.metadata)
        require_same(checkpoint.path, record, self.record, self._allowed)
        weights = self._indices("weight", "variable") if stored & {"weight", "variable"} else []
        if sums_in(record):
            # Beside the adapter, the checkpoint has only the weights that its run trained.
            kinds = {_core.weight_kind(path) for path, *_ in checkpoint.leaves()}
            weights = [index for index in weights if _core.weight_kind(self._leaves[index].path) in kinds]
        chosen = sorted(
            weights
            + self._indices("factor")
            + ([] if weights_only else self._indices("random", "optimizer", "other"))
        )
        restoring = Restoring(checkpoint, [self._leaves[i] for i in chosen], self._request, weights_only)
        return {chosen[i]: value for i, value in restoring.read(restoring.present).items()}, restoring.notes

    def take_adapter(self, checkpoint: _core.Checkpoint, values: dict[int, Any]) -> None:
        self._adapter, self._values = checkpoint, self._request.exchanged(values)

    def take_base(self, path: str, channel: Channel | None) -> _core.Checkpoint:
        """Reads weights to quantize one kind at a time, so the whole model is never held unquantized."""
        checkpoint = _core.open_in_all(path, channel)
        with on_all_processes(channel):
            brings_adapter = "factor" in stored_uses(checkpoint)
            wanted = self._indices("weight", "variable", *["factor"] * brings_adapter)
            is_quantized = any(_core.unboxed(keys)[-1:] == ("qvalue",) for keys, *_ in checkpoint.leaves())
            quantized = [] if is_quantized else quantized_in(self._leaves, wanted)
            plain = sorted(set(wanted) - {index for array in quantized for index in array.parts})
            leaves = [self._leaves[index] for index in plain] + [array.weight for array in quantized]
            restoring = Restoring(checkpoint, leaves, self._request, weights_only=True)
            needed = [i for i in restoring.present if i < len(plain) and plain[i] not in self._values]
            values = restoring.read(needed)
        self._values |= {plain[i]: value for i, value in self._request.exchanged(values).items()}
        kinds: dict[str, dict[int, Quantized]] = {}
        for i in restoring.present:
            if i >= len(plain):
                kinds.setdefault(_core.weight_kind(leaves[i].path), {})[i] = quantized[i - len(plain)]
        for arrays in kinds.values():
            # The processes compute together, so none may go on if another could not read.
            with on_all_processes(channel):
                weights = restoring.read(list(arrays))
            weights = self._request.exchanged(weights)
            for i, array in arrays.items():
                self._quantize(array, weights.pop(i))
        self._base = checkpoint
        self._adapter = self._adapter or (checkpoint if brings_adapter else None)
        self.notes += checkpoint.restore_notes() + restoring.notes
        if quantized:
            self.notes.append(Routine(f"quantized as they were read ({len(quantized)}): {', '.join(kinds)}"))
        return checkpoint

    def finish(self) -> Any:
        """Checks that the adapter belongs to its base, and returns the state."""
        stored = record_in(self._adapter.metadata) if self._adapter else {}
        rest = [index for index in range(len(self._leaves)) if index not in self._values]
        is_made_up = any(self._uses[i] == "weight" and is_abstract(self._leaves[i].value) for i in rest)
        if self._adapter and is_made_up and not (self._base or sums_in(stored) or "base" in self._allowed):
            raise MismatchError(
                f"{self._adapter.path!r} holds only an adapter, and no base is given: it would go on "
                "with random weights",
                fix=FIXES["base"],
            )
        values = completed(self._leaves, self._values, self._request.init)
        if self._indices("weight") and (self.record or sums_in(stored)):
            for index in self._indices("weight"):
                if index not in self._summed:
                    self._sums.add(self._leaves[index].path, values[index])
            self.record["base"] = base_record(self._base, self._request.model, self._sums)
        if self._adapter:
            self.notes += require_same(self._adapter.path, stored, self.record, self._allowed)
            self.notes += self._unchecked(stored)
        return self._request.build(values)

    def _quantize(self, array: Quantized, weight: Any) -> None:
        self._sums.add(array.weight.path, weight)
        self._summed.update(array.parts)
        qtype, method = self.record.get("lora_weight_qtype"), self.record.get(CALIBRATION)
        self._values |= array.from_weight(weight, qtype, method)

    def _unchecked(self, stored: Record) -> list[str]:
        if "lora_alpha" not in self.record:
            alpha = stored.get("lora_alpha")
            return [f"the adapter's alpha is {alpha!r}: pass lora to have it checked"] if alpha else []
        lacking = ["alpha"] * ("lora_alpha" not in stored) + ["base"] * (not sums_in(stored))
        return [f"the adapter records no {' or '.join(lacking)} to check this run's against"] * bool(lacking)

    def _indices(self, *uses: str) -> list[int]:
        return [index for index, use in enumerate(self._uses) if use in uses]

    def _require_record_is_true(self) -> None:
        """Checks the record against the factors, since an export relies on the record alone."""
        rank = self.record["lora_rank"]
        for leaf in (self._leaves[index] for index in self._indices("factor")):
            if str(_core.unboxed(leaf.path)[-1]).endswith("lora_a") and leaf.value.shape[-1] != rank:
                raise Error(f"lora has rank {rank}, but {name_of(leaf.path)} is {list(leaf.value.shape)}")
        base = self._indices("weight")
        if base and self.record.get("lora_weight_qtype") and not quantized_in(self._leaves, base):
            raise Error("lora has a weight_qtype, but no weight of the target is quantized")
