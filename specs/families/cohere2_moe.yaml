match: {model_type: cohere2_moe}
extends: cohere2

defaults:
  head_dim: 128
  rms_norm_eps: null
  num_experts: 8
  num_experts_per_tok: 2
  expert_selection_fn: softmax
  norm_topk_prob: true
  num_shared_experts: 0
  shared_expert_combination_strategy: average
  mlp_layer_types: null
  first_k_dense_replace: 0
  prefix_dense_intermediate_size: $intermediate_size
  prefix_dense_sliding_window_pattern: 1

harmless:
  - $('rope_theta' if rope_config.rope_theta else null)
  - $('layer_norm_eps' if rms_norm_eps else null)
  - $('norm_topk_prob' if expert_selection_fn == 'softmax' else null)
  - $(null if num_shared_experts else 'shared_expert_combination_strategy')
  - $('first_k_dense_replace' if layer_types and mlp_layer_types else null)
  - $(null if ('dense' in mlp_layer_types if mlp_layer_types else first_k_dense_replace) else 'prefix_dense_*')

let:
  # transformers ignores this family's `rope_scaling`.
  rope_config: $rope_parameters
  # A prefix of dense layers has a pattern of windows of its own. The other pattern starts after it.
  past_prefix: $(layer - first_k_dense_replace)
  routed: $(mlp_layer_types[layer] != 'dense' if mlp_layer_types else past_prefix >= 0)
  windowed: $(listed_as_sliding if layer_types
    else (past_prefix + 1) % sliding_window_pattern != 0 if past_prefix >= 0
    else (layer + 1) % prefix_dense_sliding_window_pattern != 0)
  combinations:
    sum: [sum: [experts, shared_experts]]
    average: [sum: [experts, shared_experts], {op: scale, by: 0.5}]
  mixture: $(combinations[shared_expert_combination_strategy] if num_shared_experts else 'experts')

ops:
  attention_norm: {op: $('rms_norm' if rms_norm_eps else 'layer_norm'), eps: $(rms_norm_eps or layer_norm_eps)}
  attention: {rope: $(rope if not routed and prefix_dense_sliding_window_pattern == 1 else null)}
  mlp: {width: $prefix_dense_intermediate_size}
  shared_experts: {like: mlp, width: $(intermediate_size * num_shared_experts)}
  experts:
    experts: $num_experts
    router:
      top_k: $num_experts_per_tok
      score: $expert_selection_fn
      # The softmax is over the chosen experts alone.
      renormalize: $(expert_selection_fn == 'softmax' or norm_topk_prob)

layer_types:
  sparse: [residual: [attention_norm, sum: [attention, $mixture]]]
  sliding_sparse: [residual: [attention_norm, sum: [local, $mixture]]]

checkpoint: cohere2-moe
