match: {model_type: stablelm}
extends: decoder

defaults:
  vocab_size: 50304
  hidden_size: 2560
  intermediate_size: 6912
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  max_position_embeddings: 4096
  layer_norm_eps: 1e-5
  partial_rotary_factor: 0.25
  use_qkv_bias: false
  qk_layernorm: false
  use_parallel_residual: false
  rotary_scaling_factor: 1

supports:
  partial_rotary: null
  # The publisher's config has this, and transformers ignores it.
  rotary_scaling_factor: [1]

let:
  head_dim: $(hidden_size // num_attention_heads)
  qk_norm: {op: layer_norm, eps: $layer_norm_eps, over: each_head}
  layer_type: $('parallel' if use_parallel_residual else 'dense')

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_eps, bias: true}
  attention:
    bias: $(['q', 'k', 'v'] if use_qkv_bias else false)
    qk_norm: $(qk_norm if qk_layernorm else null)

layer_types:
  parallel: [residual: [attention_norm, sum: [attention, mlp]]]

checkpoint: stablelm
