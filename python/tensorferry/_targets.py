"""Finds the modules that a LoRA pattern selects, in any layer layout."""

import difflib
import re
from typing import Any

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._options import checked
from tensorferry._tree import flatten

# All the keys that stand for a layer in MaxText's paths.
_KEYS = "|".join(key.replace("_#", r"[_/]\d+") for key in sorted(_core.layer_keys(), reverse=True))
LAYER = re.compile(rf"(?<![^/])(?:(?:{_KEYS})/)+")
SINGLE = re.compile(r"(dense_|moe_)?layers[_/](\d+)/")
# Where the number of layers is not given, a pattern with numbers must match any that a model may have.
MOST_LAYERS = 256


@checked
def lora_targets(model: Any, pattern: str, *, layers: int | None = None) -> str:
    """Returns a `module_path` for `qwix.LoraRule` that selects the same modules in any layer layout.

    Args:
        model: A module, or a tree of weights, with MaxText's names.
        pattern: A regular expression for the full path of a module. `layers/` matches any layer, and both
            `layers_3/` and `layers/3/` match layer 3.
        layers: The number of layers in the model. A scanned stack can only be adapted as a unit, so a
            pattern with layer numbers must cover this many.
    """
    return only(matched_modules(model, pattern, layers or MOST_LAYERS))


def only(paths: list[str]) -> str:
    return "|".join(map(re.escape, paths))


def matched_modules(model: Any, pattern: str, layers: int) -> list[str]:
    try:
        matches = re.compile(pattern).fullmatch
    except re.error as error:
        raise Error(f"the LoRA pattern {pattern!r} is not a regular expression: {error}") from error
    modules = _modules(model)
    dense = len({found[0] for path in modules if (found := re.search(r"dense_layers[_/]\d+/", path))})

    def is_meant(path: str) -> bool:
        layer = LAYER.search(path)
        if matches(path) or not layer:
            return bool(matches(path))
        before, inside = path[: layer.start()], _inner_spellings(path[layer.end() :])

        def matches_as(*names: str) -> bool:
            return any(matches(f"{before}{name}/{inner}") for name in names for inner in inside)

        group = re.match("(dense_|moe_)?", layer[0]).group()  # type: ignore[union-attr]
        if matches_as(layer[0][:-1], "layers", f"{group}layers", *["moe_stack"] * (group == "moe_")):
            return True
        if single := SINGLE.fullmatch(layer[0]):
            number = int(single[2])
            return matches_as(*_numbered(number + dense * (group == "moe_")), *_numbered(number, group))
        hits = [matches_as(*_numbered(number), *_numbered(number, group)) for number in range(layers)]
        # In Gemma 3's blocks a number is also a position, which matching the path itself has covered.
        if any(hits) and not all(hits) and not re.search(r"\d", layer[0]):
            raise Error(
                f"the LoRA pattern {pattern!r} matches only some layers of {path!r}, which is one stack of "
                "scanned layers",
                fix="write `layers/` for all of them, or run with scan_layers=false",
            )
        return all(hits)

    meant = [path for path in modules if is_meant(path)]
    if not meant:
        raise Error(_no_match(pattern, modules))
    return meant


def _modules(model: Any) -> list[str]:
    """Returns the modules that have a matrix of their own."""
    modules = set()
    for leaf in flatten(model)[0]:
        keys = [str(key) for key in _core.unboxed(leaf.path)]
        keys = keys[:-2] if keys[-2:] == ["array", "qvalue"] else keys
        while keys[:1] == ["params"]:
            del keys[0]
        is_matrix = len(getattr(leaf.value, "shape", ())) > 1 and "rngs" not in keys
        if is_matrix and len(keys) > 1 and keys[-1] not in ("scale", "bias", "zero_point", "layer_scalar"):
            modules.add("/".join(keys[:-1]))
    return sorted(modules)


def _numbered(number: int, group: str = "") -> list[str]:
    return [f"{group}layers_{number}", f"{group}layers/{number}", f"scanned_blocks/layers_{number}"]


def _inner_spellings(path: str) -> set[str]:
    """Gemma 2 has two layers in one module, and MaxText's own pattern for DeepSeek leaves a level out."""
    return {path, re.sub(r"_(local|global)(?=/)|^DeepSeekMoeBlock_0/", "", path)}


def _no_match(pattern: str, modules: list[str]) -> str:
    def words(text: str) -> list[str]:
        return re.findall(r"[a-z0-9_]+", text.lower())

    def nearness(path: str) -> float:
        # The last key counts twice, as most paths share the others.
        keys = words(path) + words(path)[-1:]
        ratios = [[difflib.SequenceMatcher(None, key, word).ratio() for word in wanted] for key in keys]
        return sum(max(each, default=0) for each in ratios) / max(len(keys), 1)

    wanted = set(words(pattern))
    kinds = sorted(sorted({LAYER.sub("layers/", path, 1) for path in modules}), key=nearness, reverse=True)
    lines = "".join(f"\n  {ascii(path)[1:-1]}" for path in kinds[:8])
    return (
        f"the LoRA pattern {pattern!r} matches no module with weights. It must match a whole path. "
        f"The nearest of the {len(kinds)} kinds are:\n{lines}"
    )
