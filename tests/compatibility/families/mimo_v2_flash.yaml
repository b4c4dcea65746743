# The publisher's config has names of its own. They apply where transformers' are absent.
match: {model_type: mimo_v2_flash}
extends: glm4_moe

defaults:
  num_key_value_heads: 4
  swa_num_key_value_heads: $(2 * num_key_value_heads)
  head_dim: 192
  v_head_dim: 128
  attention_value_scale: 0.707
  add_full_attention_sink_bias: false
  add_swa_attention_sink_bias: true
  sliding_window: 129
  sliding_window_size: null
  hybrid_layer_pattern: null
  mlp_layer_types: null
  moe_layer_freq: null
  layernorm_epsilon: 1e-5
  rms_norm_eps: $layernorm_epsilon
  partial_rotary_factor: 0.334
  rope_theta: 5e6
  swa_rope_theta: 10000
  n_routed_experts: 256
  n_shared_experts: 0
  moe_intermediate_size: 2048

supports:
  rope_per_layer_type: null
  n_shared_experts: [0, null]

let:
  rope_config: $(rope_parameters.full_attention or rope_scaling or rope_parameters)
  windowed: $(listed_as_sliding if layer_types else hybrid_layer_pattern[layer] if hybrid_layer_pattern
    else layer > 0 and (layer + 1) % 6 != 0)
  routed: $(mlp_layer_types[layer] == 'sparse' if mlp_layer_types else moe_layer_freq[layer] if moe_layer_freq
    else layer > 0)

ops:
  attention:
    qk_norm: null
    value_dim: $v_head_dim
    value_scale: $attention_value_scale
    sinks: $add_full_attention_sink_bias
  local:
    let:
      rope_config: $(rope_parameters.sliding_attention)
      theta: $(rope_parameters.sliding_attention.rope_theta or swa_rope_theta)
    rope: $rope
    kv_heads: $swa_num_key_value_heads
    sinks: $add_swa_attention_sink_bias
    # `sliding_window_size` does not count the query's own token.
    window: $(sliding_window if sliding_window_size is null else sliding_window_size + 1)

checkpoint: mimo-v2
