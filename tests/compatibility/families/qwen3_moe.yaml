match: {model_type: qwen3_moe}
extends: qwen3

defaults:
  head_dim: $(hidden_size // num_attention_heads)
  num_key_value_heads: 4
  num_experts: 128
  num_local_experts: $num_experts
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: false
  decoder_sparse_step: 1
  mlp_only_layers: []

let:
  windowed: $use_sliding_window
  routed: $(num_local_experts > 0 and layer not in (mlp_only_layers or []) and (layer + 1) % decoder_sparse_step == 0)

ops:
  experts:
    width: $moe_intermediate_size
    router: {top_k: $num_experts_per_tok, renormalize: $norm_topk_prob}

checkpoint: qwen-moe
