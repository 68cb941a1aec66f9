# The one multi-token-prediction layer that an m3 model may have, in `mtp`. The rules for `layer` go on over it.
# A recipe sets `has_prediction`, which its tensors show, and `stated_predictions`, which its config gives.
version: 1

let:
  predictions: 1 if has_prediction else 0
  predicts: layer >= layers
  has_tensors: shape('lm_head.weight') or shape('params/lm_head/kernel')

indices:
  prediction: predictions

# MaxText's files for these models ask for the layer, so a model without it must say so.
arguments:
  mtp_num_layers: predictions if has_tensors else min(stated_predictions ?? 0, 1)
