match: {model_type: gpt_neox}
extends: decoder

defaults:
  max_position_embeddings: 2048
  hidden_act: gelu
  layer_norm_eps: 1e-5
  attention_bias: true
  use_parallel_residual: true
  rotary_emb_base: 10000
  rotary_pct: 0.25

supports:
  partial_rotary: null

let:
  head_dim: $(hidden_size // num_attention_heads)
  num_key_value_heads: $num_attention_heads
  rope_theta: $rotary_emb_base
  partial_rotary_factor: $rotary_pct

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_eps, bias: true}
  mlp: {activation: $activation, bias: true}

layer_types:
  parallel: [residual: [sum: [[attention_norm, attention], [mlp_norm, mlp]]]]

layers:
  count: $num_hidden_layers
  type: $('parallel' if use_parallel_residual else 'dense')
checkpoint: gpt-neox
