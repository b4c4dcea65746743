match: {model_type: mistral}
extends: decoder

defaults:
  num_key_value_heads: 8
  max_position_embeddings: 131072
  sliding_window: 4096

let:
  attention_bias: false
  windowed: $(sliding_window is not null and (not layer_types or listed_as_sliding))

checkpoint: llama
