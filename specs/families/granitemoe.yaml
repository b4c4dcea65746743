match: {model_type: granitemoe}
extends: decoder

defaults:
  max_position_embeddings: 2048
  num_local_experts: 8
  num_experts_per_tok: 2
  embedding_multiplier: 1
  attention_multiplier: 1
  residual_multiplier: 1
  logits_scaling: 1

ops:
  attention: {scale: $attention_multiplier}
  experts:
    op: moe
    experts: $num_local_experts
    width: $intermediate_size
    activation: $gated_activation
    router: {top_k: $num_experts_per_tok}
  damping: {op: scale, by: $residual_multiplier}

layer_types:
  sparse: [residual: [attention_norm, attention, damping], residual: [experts_norm, experts, damping]]

input: [{op: embedding}, {op: scale, by: $embedding_multiplier}]
layers: {type: sparse, count: $num_hidden_layers}
output: [final_norm, {op: lm_head, tied: $tie_word_embeddings}, {op: scale, by: $(1 / logits_scaling)}]
checkpoint: granitemoe
