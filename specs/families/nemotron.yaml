match: {model_type: nemotron}
extends: llama

defaults:
  vocab_size: 256000
  hidden_size: 6144
  intermediate_size: 24576
  num_hidden_layers: 32
  num_attention_heads: 48
  max_position_embeddings: 4096
  hidden_act: relu2
  norm_eps: 1e-5
  partial_rotary_factor: 0.5

supports:
  partial_rotary: null

ops:
  attention_norm: {op: layer_norm, eps: $norm_eps, bias: true, weight_offset: 1}
  mlp: {activation: $activation}
