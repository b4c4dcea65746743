match: {model_type: hunyuan_v1_moe}
extends: hunyuan_v1_dense

defaults:
  num_experts: 1
  num_local_experts: $num_experts
  moe_topk: 1
  num_experts_per_tok: $moe_topk
  use_mixed_mlp_moe: true
  moe_layer_num_skipped: 0
  norm_topk_prob: true
  routed_scaling_factor: 1
  group_limited_greedy: false

# The publisher's config has these. transformers ignores them, and implements one value of each.
supports:
  use_mixed_mlp_moe: [true]
  moe_layer_num_skipped: [0]
  norm_topk_prob: [true]
  routed_scaling_factor: [1]
  group_limited_greedy: [false]

harmless:
  # transformers gives every MLP the width `intermediate_size`, and any other fails to fit the tensors.
  - moe_intermediate_size
  - num_shared_expert
  # Training.
  - moe_drop_tokens
  - moe_random_routing_dropped_token

let:
  routed: true

ops:
  experts:
    experts: $(num_local_experts[layer] if is_list(num_local_experts) else num_local_experts)
    router:
      top_k: $(num_experts_per_tok[layer] if is_list(num_experts_per_tok) else num_experts_per_tok)
  shared_experts: {like: mlp}

layer_types:
  sparse: [residual: [attention_norm, attention], residual: [experts_norm, sum: [experts, shared_experts]]]
