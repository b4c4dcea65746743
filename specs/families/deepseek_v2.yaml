match: {model_type: deepseek_v2}
extends: decoder

defaults:
  vocab_size: 102400
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  mlp_bias: false
  first_k_dense_replace: 0
  moe_layer_freq: 1
  n_routed_experts: 64
  n_shared_experts: 2
  moe_intermediate_size: 1407
  topk_method: greedy
  scoring_func: softmax
  norm_topk_prob: false
  routed_scaling_factor: 1

supports:
  topk_method: [greedy, group_limited_greedy]
  # The publisher's code reads these. transformers ignores them, and implements one value of each.
  moe_layer_freq: [1]
  scoring_func: [softmax]
  norm_topk_prob: [false, null]

harmless:
  # Every head has its own keys and values, and their sizes follow from other keys.
  - num_key_value_heads
  - head_dim
  - qk_head_dim
  - ep_size
  - $('intermediate_size' if first_k_dense_replace == 0 else null)
  - $(null if grouped else '*_group')

let:
  routed: $(layer >= first_k_dense_replace)
  mlp_type: $(('shared' if n_shared_experts else 'sparse') if routed else 'dense')
  grouped: $(topk_method == 'group_limited_greedy' and n_group > 1)
  groups: {count: $n_group, keep: $topk_group, score_top: 1}
  rope_pairs: adjacent
  # Under `mscale_all_dim`, YaRN's temperature also reaches the dimensions that do not rotate.
  mscale: $(1 + 0.1 * rope_config.mscale_all_dim * log(max(rope_factor, 1))
    if rope_type != 'default' and rope_config.mscale_all_dim else 1)
  head_dim: $qk_rope_head_dim
  checkpoint_scheme: deepseek
  # A save takes a rule's first name, and these queries have another.
  with_direct_queries:
    extends: $checkpoint_scheme
    tensors:
      layers.{layer}.attention.q: model.layers.{layer}.self_attn.q_proj

ops:
  attention:
    op: latent_attention
    kv_heads: null
    head_dim: null
    q_rank: $q_lora_rank
    kv_rank: $kv_lora_rank
    nope_dim: $qk_nope_head_dim
    rope_dim: $qk_rope_head_dim
    value_dim: $v_head_dim
    scale: $(mscale ** 2 / sqrt(qk_nope_head_dim + qk_rope_head_dim) if mscale != 1 else null)
  local: null
  mlp: {bias: $mlp_bias}
  experts:
    experts: $n_routed_experts
    width: $moe_intermediate_size
    router:
      top_k: $num_experts_per_tok
      renormalize: false
      groups: $(groups if grouped else null)
      scale: $routed_scaling_factor
  shared_experts: {like: mlp, width: $(moe_intermediate_size * n_shared_experts)}

layer_types:
  shared: [residual: [attention_norm, attention], residual: [experts_norm, sum: [experts, shared_experts]]]

layers: {type: $mlp_type, count: $num_hidden_layers}
checkpoint: $(checkpoint_scheme if q_lora_rank else with_direct_queries)
