# A clamp on Q, K and V after a norm over the projection, and softmax routing that is not renormalised.
match: {model_type: olmoe}
extends: decoder

let:
  routed: true

ops:
  attention: {clamp: $clip_qkv, qk_norm: {eps: $rms_norm_eps, over: projection}}
  experts:
    experts: $num_experts
    router: {top_k: $num_experts_per_tok, renormalize: $norm_topk_prob}

checkpoint: qwen-moe
