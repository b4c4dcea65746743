match: {model_type: phi}
extends: decoder

defaults:
  vocab_size: 51200
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 24
  num_attention_heads: 32
  max_position_embeddings: 2048
  hidden_act: gelu_new
  layer_norm_eps: 1e-5
  partial_rotary_factor: 0.5
  qk_layernorm: false

supports:
  partial_rotary: null

let:
  layer_norm: {op: layer_norm, eps: $layer_norm_eps, bias: true}

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_eps, bias: true}
  attention: {bias: true, qk_norm: $(layer_norm if qk_layernorm else null)}
  mlp: {activation: $activation, bias: true}

layer_types:
  dense: [residual: [attention_norm, sum: [attention, mlp]]]

output: [final_norm, {op: lm_head, tied: $tie_word_embeddings, bias: true}]
checkpoint: phi
