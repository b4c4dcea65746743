match: {model_type: seed_oss}
extends: llama

defaults:
  vocab_size: 155136
  hidden_size: 4096
  intermediate_size: 27648
  num_hidden_layers: 64
  num_attention_heads: 80
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 524288
  attention_bias: true
  attention_out_bias: false

ops:
  attention:
    head_dim: $(head_dim or hidden_size // num_attention_heads)
    bias: $((true if attention_out_bias else ['q', 'k', 'v']) if attention_bias
      else ['out'] if attention_out_bias else false)
