# How `specjit verify` makes a tiny config from transformers' default one. A key is a shell pattern, and applies only if
# the config has it. The first pattern that matches counts.

# Sizes differ from each other where the models allow it, so that a spec cannot mistake one for another.
sizes:
  vocab_size*: 96
  hidden_size: 64
  n_embd: 64
  d_model: 64
  word_embed_proj_dim: 64
  hidden_size_per_layer_input: 8
  max_position_embeddings: 256
  n_positions: 256
  bos_token_id: 1
  eos_token_id: 2
  "*_token_id": 0

  # Attention
  num_attention_heads: 4
  n_head: 4
  n_heads: 4
  num_key_value_heads: 2
  num_kv_heads: 2
  head_dim: 24
  rotary_dim: 8
  q_lora_rank: 40
  kv_lora_rank: 28
  qk_nope_head_dim: 12
  qk_rope_head_dim: 8
  v_head_dim: 20
  # With this many heads no two keys tie at a score of zero, where torch's choice is arbitrary.
  index*_n_heads: 24
  index*_head_dim: 32
  index_topk: 7
  indexer_kv_heads: 1
  indexer_budget: 9
  indexer_compress_ratio: 3

  # MLPs and experts
  moe_intermediate_size: 24
  "*shared*_intermediate_size": 40
  shared_intermediate_size: 40
  intermediate_size: 80
  "*intermediate_size*": 48
  ffn_dim: 80
  ffn_hidden_size: 80
  n_inner: 80
  block_multiple_of: 16
  num_experts: 8
  num_local_experts: 8
  n_routed_experts: 8
  moe_num_experts: 8
  num_experts_per_tok*: 3
  top_k_experts: 3
  moe_k: 3
  moe_topk: 3
  n_group: 4
  num_expert_group: 4
  topk_group: 2
  first_k_dense_replace: 1
  num_dense_layers: 1

  # Recurrent layers
  linear_num_key_heads: 2
  linear_num_value_heads: 4
  linear_key_head_dim: 16
  linear_value_head_dim: 24
  linear_num_heads: 2
  linear_head_dim: 12
  mamba_n*_heads: 8
  mamba_head_dim: 16
  mamba_d_head: 16
  mamba_d_state: 12
  "*state_size": 12
  n_groups: 2
  mamba_n_groups: 2
  chunk_size: 16
  mamba_chunk_size: 16
  attn_layer_period: 2
  attn_layer_offset: 1
  attn_layer_indices: [1, 3]
  hc_lowrank: 10

# A config that has one of these keys gets the settings under it too, since they depend on each other.
beside:
  kv_lora_rank: {num_key_value_heads: 4, head_dim: 8}
  attention_k_eq_v: {attention_k_eq_v: true, global_head_dim: 32, num_global_key_value_heads: 1}
  state_size: {num_heads: 8, head_dim: 16}
  mamba_d_state: {layer_types: [linear_attention, full_attention, linear_attention, full_attention]}
  conv_L_cache: {layer_types: [conv, full_attention, conv, full_attention]}

# Off their defaults, so that a spec which ignores one departs. These apply inside `rope_parameters` too. One that the
# family refuses is left out, with a warning.
varied:
  # Beside a mean square of 1 or more, a small epsilon would not show.
  "*norm_eps": 0.05
  "*norm_epsilon": 0.05
  rope_theta: 150.0
  original_max_position_embeddings: 16
  sliding_window: 6
  use_sliding_window: true
  max_window_layers: 2
  attention_chunk_size: 7
  floor_scale: 10
  attn_scale: 0.4
  query_pre_attn_scalar: 40
  attention_multiplier: 0.15
  attention_value_scale: 0.6
  attn_logit_softcapping: 1.5
  clip_qkv: 1.2
  hidden_act: gelu
  hidden_activation: silu
  activation_function: silu
  embedding_multiplier: 3.0
  residual_multiplier: 0.4
  logits_scaling: 2.0
  logit_scale: 0.5
  final_logit_softcapping: 3.0
  route*_scal*: 1.5
  n_shared_experts: 3
  num_shared_experts: 3
  "*conv_kernel*": 3
  mamba_d_conv: 3
  attention_bias: true
  mlp_bias: true
  use_qk_norm: true
  qk_layernorm: true
  mup_enabled: true
  enable_moe_block: true

# These get the opposite of their default.
flipped: [tie_word_embeddings, norm_topk_prob]
