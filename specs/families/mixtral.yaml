match: {model_type: mixtral}
extends: mistral

defaults:
  rms_norm_eps: 1e-5
  rope_theta: 1e6
  sliding_window: null
  num_experts: 8
  num_local_experts: $num_experts
  num_experts_per_tok: 2

let:
  windowed: $(sliding_window is not null)
  routed: true

ops:
  experts: {router: {top_k: $num_experts_per_tok}}

checkpoint: mixtral
