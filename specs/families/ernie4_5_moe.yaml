match: {model_type: ernie4_5_moe}
extends: ernie4_5

defaults:
  hidden_size: 2560
  intermediate_size: 12288
  num_hidden_layers: 28
  num_attention_heads: 20
  num_key_value_heads: 4
  head_dim: null
  moe_intermediate_size: 1536
  moe_num_experts: 64
  num_experts: $moe_num_experts
  moe_k: 6
  num_experts_per_tok: $moe_k
  moe_num_shared_experts: 2
  moe_layer_start_index: 1
  moe_layer_end_index: -1
  moe_layer_interval: 1
  moe_norm_min: 1e-12
  moe_use_aux_free: true

supports:
  moe_norm_min: [1e-12]
  # The publisher's switch for the selection bias, which transformers always has.
  moe_use_aux_free: [true]

harmless:
  - $('intermediate_size' if moe_layer_start_index == 0 and moe_layer_interval == 1 else null)
  # Training, and multi-token prediction.
  - moe_capacity
  - moe_gate
  - multi_token_pred_lambda
  - num_mtp_layers

let:
  routed: $((layer + 1) % moe_layer_interval == 0 and layer >= moe_layer_start_index
    and (moe_layer_end_index == -1 or layer <= moe_layer_end_index))
  with_shared: {sum: [experts, shared_experts]}

ops:
  experts:
    experts: $num_experts
    width: $moe_intermediate_size
    router: {top_k: $num_experts_per_tok, selection_bias: true}
  shared_experts: {like: mlp, width: $(moe_intermediate_size * moe_num_shared_experts)}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, mlp]]
  sparse:
    - residual: [attention_norm, attention]
    - residual: [experts_norm, $(with_shared if moe_num_shared_experts else 'experts')]

output: [final_norm, {op: lm_head, tied: $tie_word_embeddings, bias: $use_bias}]
checkpoint: ernie-moe
