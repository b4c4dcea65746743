match: {model_type: ernie4_5}
extends: decoder

defaults:
  vocab_size: 103424
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 18
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 128
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  tie_word_embeddings: true
  rope_theta: 5e5
  use_bias: false

let:
  rope_pairs: adjacent

ops:
  attention: {head_dim: $(head_dim or hidden_size // num_attention_heads), bias: $use_bias}
  mlp: {bias: $use_bias}

checkpoint: llama
