match: {model_type: minimax_m2}
extends: decoder

defaults:
  vocab_size: 200064
  hidden_size: 3072
  intermediate_size: 1536
  num_hidden_layers: 62
  num_attention_heads: 48
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 196608
  rope_theta: 5e6
  rotary_dim: $head_dim
  partial_rotary_factor: $(rotary_dim / head_dim)
  num_experts: 256
  num_local_experts: $num_experts
  num_experts_per_tok: 8
  attn_type_list: null
  use_qk_norm: true
  qk_norm_type: per_layer
  scoring_func: sigmoid
  use_routing_bias: true
  shared_intermediate_size: 0

supports:
  partial_rotary: null
  # The publisher's config has these. transformers ignores them, and implements one value of each.
  lightning_attention: [false]
  use_qk_norm: [true]
  qk_norm_type: [per_layer]
  scoring_func: [sigmoid]
  use_routing_bias: [true]
  shared_intermediate_size: [0]

harmless:
  - $('rotary_dim' if rotary_dim == int(head_dim * partial_rotary) else null)
  # Multi-token prediction, and parts of MiniMax-M1 that this model lacks.
  - use_mtp
  - num_mtp_modules
  - mlp_intermediate_size
  - shared_moe_mode
  - layernorm_*_beta

let:
  routed: true
  lightning_attention: $(0 in (attn_type_list or []))

ops:
  attention: {bias: false, qk_norm: {eps: $rms_norm_eps, over: projection}}
  experts: {router: {top_k: $num_experts_per_tok, score: sigmoid, selection_bias: true}}

checkpoint: minimax-m2
