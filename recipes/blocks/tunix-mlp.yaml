# Tunix's names for a gated MLP in every layer.
version: 1

libraries:
  tunix:
    tensors:
      - hf: model.layers.{layer}.mlp
        path: layers/{layer}/mlp
        tensors:
          - {hf: gate_proj.weight, path: gate_proj/kernel, axes: mlp embed -> embed mlp}
          - {hf: up_proj.weight, path: up_proj/kernel, axes: mlp embed -> embed mlp}
          - {hf: down_proj.weight, path: down_proj/kernel, axes: embed mlp -> mlp embed}
