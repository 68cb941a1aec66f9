# The audio tower of Qwen3-Omni.
version: 1

let:
  audio: outer.thinker_config.audio_config
  # A run may have the vision tower without this one.
  hears: multimodal and (not is_maxtext or shape('params/audio_encoder/Qwen3OmniAudioProjector_0/proj1/bias') != null)
  audio_width: audio.d_model ?? 1280
  audio_heads: audio.encoder_attention_heads ?? 20
  audio_mlp: audio.encoder_ffn_dim ?? 5120
  audio_layers: audio.encoder_layers ?? 32
  audio_out: audio.output_dim ?? 3584
  bins: audio.num_mel_bins ?? 128
  filters: audio.downsample_hidden_size ?? 480
  chunk_frames: 2 * (audio.n_window ?? 50)
  window_frames: audio.n_window_infer ?? 800
  # MaxText's tower attends within one chunk, whatever the window.
  hears_exactly: window_frames // chunk_frames == 1 and (audio.activation_function ?? 'gelu') == 'gelu'
  tower_out_name: 'out_proj'

indices:
  audio_block: audio_layers
  convolution: 3

tensors:
  - when: hears
    hf: audio_tower
    maxtext: audio_encoder
    sizes: {width: audio_width, inner: audio_width, heads: audio_heads, head: audio_width / audio_heads, mlp: audio_mlp,
            rows: 3, columns: 3, features: filters * ((bins + 7) // 8)}
    tensors:
      - maxtext: Qwen3OmniAudioProjector_0
        tensors:
          - {hf: proj1.weight, maxtext: proj1/kernel, axes: inner width -> width inner}
          - {hf: proj1.bias, maxtext: proj1/bias, axes: inner}
          - {hf: proj2.weight, maxtext: proj2/kernel, axes: audio_out inner -> inner audio_out}
          - {hf: proj2.bias, maxtext: proj2/bias, axes: audio_out}
      - maxtext: Qwen3OmniAudioEncoder_0
        tensors:
          - {hf: conv_out.weight, maxtext: conv_out/kernel, axes: width features -> features width}
          - {hf: ln_post, maxtext: layernorm_post, include: blocks/layer-norm}
          - hf: conv2d{convolution + 1}
            maxtext: conv2d{convolution + 1}
            sizes: {channels: filters if convolution else 1}
            tensors:
              - {hf: weight, maxtext: kernel, axes: filters channels rows columns -> rows columns channels filters}
              - {hf: bias, maxtext: bias, axes: filters}
          - hf: layers.{audio_block}
            maxtext: layers_{audio_block}
            tensors:
              - {hf: self_attn_layer_norm, maxtext: input_layer_norm, include: blocks/layer-norm}
              - {hf: final_layer_norm, maxtext: post_attention_layer_norm, include: blocks/layer-norm}
              - {hf: self_attn, maxtext: self_attention_audio, include: blocks/tower-attention}
              - {hf: fc1.weight, maxtext: AudioMLP/wi/kernel, axes: mlp width -> width mlp}
              - {hf: fc1.bias, maxtext: AudioMLP/wi/bias, axes: mlp}
              - {hf: fc2.weight, maxtext: AudioMLP/wo/kernel, axes: width mlp -> mlp width}
              - {hf: fc2.bias, maxtext: AudioMLP/wo/bias, axes: width}

refuse:
  - when: exporting and multimodal and not hears and not complete
    say: it has the vision tower and no audio tower; pass --config with the original's folder, or --text-only

notes:
  - when: hears and not hears_exactly and not exporting
    say: the arguments leave the audio tower off, since MaxText's attends within {chunk_frames} frames, and this one
      within {window_frames}

arguments:
  use_audio: true if multimodal and hears_exactly else false
  d_model_for_audio: audio_width if multimodal
  encoder_layers_for_audio: audio_layers if multimodal
  encoder_attention_heads_for_audio: audio_heads if multimodal
  encoder_ffn_dim_for_audio: audio_mlp if multimodal
  num_mel_bins_for_audio: bins if multimodal
  downsample_hidden_size_for_audio: filters if multimodal
  output_dim_for_audio: audio_out if multimodal
  n_window_for_audio: chunk_frames // 2 if multimodal
  position_id_per_seconds: outer.thinker_config.position_id_per_seconds ?? 25 if multimodal
