match: {model_type: gemma}
extends: decoder

defaults:
  vocab_size: 256000
  hidden_size: 3072
  intermediate_size: 24576
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: 256
  max_position_embeddings: 8192
  hidden_act: gelu_pytorch_tanh
  tie_word_embeddings: true
  use_bidirectional_attention: false

supports:
  use_bidirectional_attention: [false, null]

# transformers reads `hidden_act` instead.
harmless: [hidden_activation]

let:
  # The first releases say `gelu`, and mean its tanh approximation.
  activation: $('gelu_tanh' if hidden_act == 'gelu' else activations[hidden_act])

ops:
  attention_norm: {weight_offset: 1}

input: [{op: embedding}, {op: scale, by: $(sqrt(hidden_size))}]
checkpoint: llama
