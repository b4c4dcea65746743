match: {model_type: granitemoe}
extends: granite

defaults:
  num_local_experts: 8
  num_experts_per_tok: 2

let:
  routed: true

ops:
  experts: {router: {top_k: $num_experts_per_tok}}

layer_types:
  sparse: [residual: [attention_norm, attention, damping], residual: [experts_norm, experts, damping]]

checkpoint: granitemoe
