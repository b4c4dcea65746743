match: {model_type: glm}
extends: decoder

defaults:
  vocab_size: 151552
  hidden_size: 4096
  intermediate_size: 13696
  num_hidden_layers: 40
  num_attention_heads: 32
  num_key_value_heads: 2
  head_dim: 128
  max_position_embeddings: 131072
  rms_norm_eps: 1.5625e-7
  attention_bias: true
  partial_rotary_factor: 0.5

supports:
  partial_rotary: null

let:
  rope_pairs: adjacent

ops:
  attention:
    bias: $(['q', 'k', 'v'] if attention_bias else false)

checkpoint: glm
