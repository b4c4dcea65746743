# Also Kimi K2, and the text part of Kimi K2.5.
match: {model_type: [deepseek_v3, kimi_k2, kimi_k25]}
extends: deepseek_v2

defaults:
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 61
  num_attention_heads: 128
  max_position_embeddings: 4096
  rope_interleave: true
  first_k_dense_replace: 3
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  n_group: 8
  topk_group: 4
  topk_method: noaux_tc
  scoring_func: sigmoid
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  outer_config: null

supports:
  topk_method: [noaux_tc]
  scoring_func: [sigmoid]
  norm_topk_prob: null
  mlp_bias: [false]

harmless:
  - num_mtp_layers
  - $('text_config.tie_word_embeddings' if outer_config.tie_word_embeddings is not null else null)
  - ignore_index
  - projection_*
  - use_unified_vision_chunk

let:
  checkpoint_scheme: $('kimi-k25' if outer_config.model_type == 'kimi_k25' else 'deepseek')
  grouped: $((n_group or 1) > 1)
  groups: {count: $n_group, keep: $topk_group}
  rope_pairs: $('adjacent' if rope_interleave else null)

ops:
  experts:
    router:
      top_k: $num_experts_per_tok
      score: sigmoid
      selection_bias: true
      renormalize: $norm_topk_prob
      groups: $(groups if grouped else null)
      scale: $routed_scaling_factor

output:
  - final_norm
  - op: lm_head
    tied: $(tie_word_embeddings if outer_config.tie_word_embeddings is null else outer_config.tie_word_embeddings)
