match: {model_type: olmoe}
extends: decoder

defaults:
  vocab_size: 50304
  hidden_size: 2048
  intermediate_size: 2048
  num_hidden_layers: 16
  num_attention_heads: 16
  max_position_embeddings: 4096
  rms_norm_eps: 1e-5
  clip_qkv: null
  num_experts: 64
  num_local_experts: $num_experts
  num_experts_per_tok: 8
  norm_topk_prob: false

let:
  routed: true

ops:
  attention: {clamp: $clip_qkv, qk_norm: {eps: $rms_norm_eps, over: projection}}
  experts: {router: {top_k: $num_experts_per_tok, renormalize: $norm_topk_prob}}

checkpoint: qwen-moe
