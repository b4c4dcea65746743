match: {model_type: starcoder2}
extends: decoder

defaults:
  vocab_size: 49152
  hidden_size: 3072
  intermediate_size: 12288
  num_hidden_layers: 30
  num_attention_heads: 24
  num_key_value_heads: 2
  max_position_embeddings: 4096
  hidden_act: gelu_pytorch_tanh
  norm_epsilon: 1e-5
  use_bias: true
  tie_word_embeddings: true
  mlp_type: default
  norm_type: layer_norm
  scale_attn_weights: true

# The publisher's config has these. transformers ignores them, and implements one value of each.
supports:
  mlp_type: [default]
  norm_type: [layer_norm]
  scale_attn_weights: [true]

# Left over from GPTBigCode's config. transformers reads `hidden_act` and `norm_epsilon` instead.
harmless: [activation_function, layer_norm_epsilon, "*attention_softmax_in_fp32"]

let:
  windowed: $(sliding_window is not null)

ops:
  attention_norm: {op: layer_norm, eps: $norm_epsilon, bias: true}
  attention: {bias: $use_bias}
  mlp: {activation: $activation, bias: $use_bias}

checkpoint: starcoder2
