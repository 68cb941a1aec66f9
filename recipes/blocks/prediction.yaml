# Multi-token-prediction layers, which MaxText keeps in `mtp_block`. A model has those that its tensors show.
# The rules for `layer` go on over them, past `layers`. The rest of each one needs rules for `prediction`.
version: 1

let:
  # The Hugging Face tensor that shows prediction layer number `layer`, counted from 0.
  prediction_mark: 'model.layers.{layers + layer}.enorm.weight'
  predictions: find(each_layer(not shape(prediction_mark) and not shape(
    'params/mtp_block/mtp_layer_{layer + 1}/mtp_{layer + 1}_embedding_norm/scale')), true) ?? layers
  predicts: layer >= layers
  layer_path: ('mtp_block/mtp_layer_{layer - layers + 1}/mtp_{layer - layers + 1}_transformer_layer' if predicts
    else 'decoder/layers_{layer}')
  mtp: 'mtp_{prediction + 1}'

indices:
  prediction: predictions

notes:
  - when: predictions and not is_maxtext
    say: MaxText uses its multi-token prediction only in a run with mtp_num_layers={predictions}

export:
  - when: (config.num_nextn_predict_layers ?? 0) != predictions and not complete
    set: {num_nextn_predict_layers: predictions}
    say: config.json now counts the multi-token-prediction layers that the checkpoint has, which is {predictions}
