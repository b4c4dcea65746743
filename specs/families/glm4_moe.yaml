match: {model_type: glm4_moe}
extends: decoder

defaults:
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  partial_rotary_factor: 0.5
  use_qk_norm: false
  first_k_dense_replace: 1
  n_routed_experts: 128
  num_local_experts: $n_routed_experts
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 1408
  n_group: 1
  topk_group: 1
  norm_topk_prob: true
  routed_scaling_factor: 1
  scoring_func: sigmoid

supports:
  partial_rotary: null
  scoring_func: [sigmoid]

harmless:
  - $('topk_group' if (n_group or 1) == 1 else null)

let:
  routed: $(layer >= first_k_dense_replace)
  qk_norm: {eps: $rms_norm_eps}
  groups: {count: $n_group, keep: $topk_group}

ops:
  attention:
    bias: $(['q', 'k', 'v'] if attention_bias else false)
    qk_norm: $(qk_norm if use_qk_norm else null)
  experts:
    width: $moe_intermediate_size
    router:
      top_k: $num_experts_per_tok
      score: sigmoid
      selection_bias: true
      renormalize: $norm_topk_prob
      groups: $(groups if (n_group or 1) > 1 else null)
      scale: $routed_scaling_factor
  shared_experts: {like: mlp, width: $(moe_intermediate_size * n_shared_experts)}

layer_types:
  shared: [residual: [attention_norm, attention], residual: [experts_norm, sum: [experts, shared_experts]]]

layers:
  count: $num_hidden_layers
  type: $('shared' if routed and n_shared_experts else layer_type)
checkpoint: glm4-moe
