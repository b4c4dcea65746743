# Mistral with `layer_types`, which that family reads too.
match: {model_type: ministral}
extends: mistral

defaults:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
