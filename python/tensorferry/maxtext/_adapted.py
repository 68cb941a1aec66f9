"""Puts qwix's LoRA on a MaxText model, in any layer layout, without running the model."""

import math
from typing import Any

import jax
import numpy as np
import qwix
from flax import nnx

from tensorferry import _core
from tensorferry._adapter import Record
from tensorferry._errors import Error, logger
from tensorferry._patch import find
from tensorferry._quantized import quantized_in
from tensorferry._targets import matched_modules, only
from tensorferry._tree import flatten, flatten_values

QTYPES = ("int8", "int4", "nf4", "float8_e4m3fn")
SHARDING_KEYS = {"sharding", "out_sharding", "sharding_names"}

DenseGeneral = find("maxtext.layers.linears.DenseGeneral")
HowToQuantize = find("qwix._src.core.qarray.HowToQuantize")
WithAux = find("qwix._src.providers.boxed_param.WithAux")
dummy_inputs = find("maxtext.utils.lora_utils._prepare_dummy_inputs")
with_sharding = find("maxtext.utils.sharding.get_nnx_var_named_sharding_with_scan_axis")


class KeepsTypes(qwix.LoraProvider):  # type: ignore[misc]
    """Keeps the activations' dtype. Wider factors would promote it, which a scan over layers refuses."""

    def dot_general(
        self, lhs: Any, rhs: Any, dimension_numbers: Any, precision: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        preferred = more[0] if more else keywords.get("preferred_element_type")
        product = super().dot_general(lhs, rhs, dimension_numbers, precision, *more, **keywords)
        return product.astype(lhs.dtype) if preferred is None and lhs.dtype == rhs.dtype else product


class Adapted:
    """The adapter that `record` describes, for models like `base`, which may be abstract."""

    def __init__(self, base: Any, mesh: Any, config: Any, record: Record) -> None:
        self._mesh, self._config, self._record = mesh, config, record
        self._targets = matched_modules(base, record["lora_module_path"], config.num_decoder_layers)
        self._require_quantizable(base)
        base_graph, state = nnx.split(base)
        leaves, structure = jax.tree.flatten(state)

        def apply(*leaves: Any) -> Any:
            model = self._apply(nnx.merge(base_graph, structure.unflatten(leaves)))
            self._graph, adapted = nnx.split(model)
            return adapted

        # qwix finds the weights by calling the model. Compiled, that call is dropped, and it is traced once.
        self._jitted = jax.jit(apply)
        shapes = jax.eval_shape(self._jitted, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))
        self._shapes = jax.tree.map(self._placed, shapes, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self.abstract = nnx.merge(self._graph, self._shapes, copy=True)

    def traced(self, base: Any) -> Any:
        """Returns the adapted model, for use under jax.jit."""
        state = self._jitted(*jax.tree.leaves(nnx.state(base)))
        return nnx.merge(self._graph, state)

    def made_from(self, base: Any) -> Any:
        """Returns the adapted model, which shares the arrays of `base` that it does not quantize."""
        weights = {_core.unboxed(leaf.path): leaf.value for leaf in flatten(nnx.state(base, nnx.Param))[0]}
        leaves, build = flatten_values(self._shapes)
        values = {
            i: weights[_core.unboxed(leaf.path)]
            for i, leaf in enumerate(leaves)
            if _core.unboxed(leaf.path) in weights
        }
        quantized = quantized_in(leaves, range(len(leaves)))
        new = sorted(set(range(len(leaves))) - values.keys() - {i for each in quantized for i in each.parts})

        def make(*arrays: Any) -> list[Any]:
            made = flatten_values(self._jitted(*arrays))[0]
            return [made[index].value for index in new]

        jitted = jax.jit(make, out_shardings=[leaves[index].value.sharding for index in new])
        values |= zip(new, jitted(*jax.tree.leaves(nnx.state(base))), strict=True)
        for array in quantized:
            weight = weights[array.weight.path]
            values |= array.from_weight(
                weight.astype(array.weight.value.dtype), self._record["lora_weight_qtype"]
            )
        return nnx.merge(self._graph, build(values[index] for index in range(len(leaves))))

    def _modules(self, model: Any) -> dict[str, Any]:
        modules = {"/".join(map(str, path)): module for path, module in nnx.iter_modules(model)}
        return {path: modules[path] for path in self._targets if path in modules}

    def _require_quantizable(self, base: Any) -> None:
        qtype, tile = self._record["lora_weight_qtype"], self._record["lora_tile_size"]
        try:
            if qtype:
                jax.eval_shape(
                    lambda x: qwix.quantize(x, qtype, tiled_axes={0: tile or 1}), np.ones(tile or 1, "f")
                )
        except (TypeError, ValueError) as error:
            raise Error(
                f"lora.lora_weight_qtype={qtype}: {error}", fix=f"use one of {', '.join(QTYPES)}"
            ) from error
        for path, module in self._modules(base).items():
            if tile and isinstance(module, DenseGeneral) and module.in_features_shape[-1] % tile:
                size = module.in_features_shape[-1]
                raise Error(
                    f"lora.lora_tile_size={tile} does not divide {size}, the last input axis of {path}"
                )

    def _apply(self, model: Any) -> Any:
        record, rngs = self._record, getattr(getattr(model, "decoder", model), "rngs", nnx.Rngs(0))
        provider = (KeepsTypes if self._config.scan_layers else qwix.LoraProvider)(
            module_path=only(self._targets),
            rank=record["lora_rank"],
            alpha=record["lora_alpha"],
            weight_qtype=record["lora_weight_qtype"],
            tile_size=record["lora_tile_size"],
        )
        # A block of local and global layers cannot gain weights while it is called, as qwix would have it.
        # Nor can the layers after Gemma 3's last block have theirs quantized.
        blocks = {"local_layers", "global_layer", *["layers_remainder"] * bool(record["lora_weight_qtype"])}
        has_blocks = any(blocks.intersection(path.split("/")) for path in self._targets)
        dense = [module for module in self._modules(model).values() if isinstance(module, DenseGeneral)]
        for module in dense if has_blocks else ():
            self._add_by_hand(module, rngs.params())
        tokens, positions = dummy_inputs(self._mesh)
        model = qwix.apply_lora_to_model(
            model,
            provider,
            decoder_input_tokens=tokens,
            decoder_positions=positions,
            rngs=rngs,
            skip_nnx_init=has_blocks and len(dense) == len(self._targets),
        )
        nnx.pop(model, nnx.Intermediate)
        adapted = set()
        for path, node in nnx.iter_graph(model):
            if "qwix_rngs" in getattr(node, "__dict__", ()):
                del node.qwix_rngs
            if isinstance(node, nnx.LoRAParam):
                adapted.add("/".join(map(str, path[:-1])))
            if isinstance(node, nnx.LoRAParam) or (path[-2:-1] == ("array",) and not self._divides(node)):
                _replicate(node)
        missed = ", ".join(path for path in self._targets if path not in adapted)
        if not adapted:
            raise Error(f"qwix can adapt none of the modules that the LoRA pattern matches: {missed}")
        if missed:
            logger.warning("the LoRA pattern matches modules that qwix does not adapt: %s", missed)
        return model

    def _add_by_hand(self, module: Any, key: Any) -> None:
        """Adds the factors that qwix would give a dense layer, with the layer axes of its kernel."""
        kernel, rank = module.kernel, self._record["lora_rank"]
        inputs, outputs = module.in_features_shape, module.out_features_shape
        depth, axis = kernel.ndim - len(inputs) - len(outputs), self._config.param_scan_axis
        layer_axes = range(axis, axis + depth)
        layers = tuple(kernel.shape[each] for each in layer_axes)
        qtype, tile = self._record["lora_weight_qtype"], self._record["lora_tile_size"]
        dtype = module.dtype if qtype else kernel.dtype

        def factor(stack: Any) -> Any:
            value = jax.numpy.moveaxis(stack, tuple(range(depth)), tuple(layer_axes))
            names = kernel.get_metadata().keys() - SHARDING_KEYS
            return nnx.LoRAParam(value, **{name: kernel.get_metadata(name) for name in names})

        he_uniform = jax.nn.initializers.he_uniform(batch_axis=tuple(range(depth)))
        module.kernel_lora_a = factor(he_uniform(key, (*layers, math.prod(inputs), rank), dtype))
        module.kernel_lora_b = factor(jax.numpy.zeros((*layers, rank, math.prod(outputs)), dtype))
        if qtype:
            summed = [each for each in range(kernel.ndim) if each not in layer_axes][: len(inputs)]
            axes: dict[str, Any] = dict(
                channelwise_axes=tuple(each for each in range(kernel.ndim) if each not in summed),
                tiled_axes={summed[-1]: tile} if tile else {},
            )
            array = jax.tree.map(kernel.replace, qwix.quantize(kernel[...].astype(dtype), qtype, **axes))
            module.kernel = WithAux(array, HowToQuantize(qtype=qtype, **axes))

    def _divides(self, node: Any) -> bool:
        """A scale has the axes of its kernel, but may be too short to be sharded along them."""
        try:
            if isinstance(node, nnx.Variable):
                with_sharding(node, self._mesh).get_value().shard_shape(node.shape)
        except ValueError:
            return False
        return True

    def _placed(self, variable: Any) -> Any:
        sharding = with_sharding(variable, self._mesh).get_value()
        return variable.replace(jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding))


def _replicate(variable: Any) -> None:
    for name in SHARDING_KEYS & variable.get_metadata().keys():
        variable.del_metadata(name)
