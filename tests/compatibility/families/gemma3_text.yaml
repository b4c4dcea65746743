# Also the text part of the multimodal model.
match: {model_type: [gemma3_text, gemma3]}
extends: gemma2

defaults:
  vocab_size: 262208
  max_position_embeddings: 131072
  final_logit_softcapping: null
  sliding_window_pattern: 6
  rope_theta: 1e6
  rope_local_base_freq: 10000
  outer_config: null

supports:
  rope_per_layer_type: null

let:
  windowed: $(listed_as_sliding if layer_types else (layer + 1) % sliding_window_pattern != 0)
  rope_config: $(rope_scaling or rope_parameters.full_attention or rope_parameters)
  theta: $(rope_config.rope_theta or rope_parameters.full_attention.rope_theta or rope_theta)

ops:
  # Q/K norm takes the place of the cap on scores, whatever the config says.
  attention: {soft_cap: null, qk_norm: {eps: $rms_norm_eps, weight_offset: 1}}
  local:
    let:
      rope_config: $(rope_parameters.sliding_attention)
      theta: $(rope_parameters.sliding_attention.rope_theta or rope_local_base_freq)
    rope: $rope
  lm_head:
    tied: $(tie_word_embeddings if outer_config.tie_word_embeddings is null else outer_config.tie_word_embeddings)
