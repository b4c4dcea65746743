match: {model_type: kimi_linear}
extends: glm4_moe_lite

defaults:
  vocab_size: 163840
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 27
  num_attention_heads: 32
  q_lora_rank: null
  qk_nope_head_dim: 128
  v_head_dim: 128
  moe_intermediate_size: 1024
  routed_scaling_factor: 2.446
  linear_attn_config: null
  linear_num_heads: 32
  linear_head_dim: 128
  linear_conv_kernel_dim: 4
  mla_use_nope: true
  moe_router_activation_func: sigmoid
  use_grouped_topk: true
  # transformers takes either name of each pair.
  max_position_embeddings: $model_max_length
  model_max_length: 1048576
  num_local_experts: $num_experts
  num_experts: 256
  num_experts_per_tok: $num_experts_per_token
  num_experts_per_token: 8
  n_shared_experts: $num_shared_experts
  num_shared_experts: 1
  n_group: $num_expert_group
  num_expert_group: 1
  norm_topk_prob: $moe_renormalize
  moe_renormalize: true

supports:
  # It also follows the convolutions.
  hidden_act: [silu, swish]
  # The publisher's config has these. transformers ignores them, and implements one value of each.
  mla_use_nope: [true]
  moe_router_activation_func: [sigmoid]
  use_grouped_topk: [true]

harmless:
  # Nothing rotates.
  - rope_*
  - $('linear_attn_config.*_layers' if layer_types else 'linear_attn_config.full_attn_layers')
  - $('linear_num_heads' if linear_attn_config.num_heads else null)
  - $('linear_head_dim' if linear_attn_config.head_dim else null)
  - $('linear_conv_kernel_dim' if linear_attn_config.short_conv_kernel_size else null)

let:
  checkpoint_scheme: kimi-linear
  is_recurrent: {linear_attention: true, full_attention: false}
  # `kda_layers` counts from 1.
  recurrent: $(is_recurrent[layer_types[layer]] if layer_types
    else layer + 1 in linear_attn_config.kda_layers if linear_attn_config.kda_layers is not null
    else layer == 0 or layer % 4 != 0)
  mixer: $('delta_net' if recurrent else 'attention')

ops:
  attention: {rope: null, scale: null}
  delta_net:
    op: kimi_delta_attention
    heads: $(linear_attn_config.num_heads or linear_num_heads)
    head_dim: $(linear_attn_config.head_dim or linear_head_dim)
    taps: $(linear_attn_config.short_conv_kernel_size or linear_conv_kernel_dim)
    eps: $rms_norm_eps
  experts: {experts: $num_local_experts}

layer_types:
  dense: [residual: [attention_norm, $mixer], residual: [mlp_norm, mlp]]
  sparse: [residual: [attention_norm, $mixer], residual: [experts_norm, experts]]
  shared: [residual: [attention_norm, $mixer], residual: [experts_norm, sum: [experts, shared_experts]]]
