match: {model_type: smollm3}
extends: llama

defaults:
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 4
  max_position_embeddings: 32768
  tie_word_embeddings: true
  rope_theta: 2e6
  use_sliding_window: false
  no_rope_layers: null
  no_rope_layer_interval: 4

harmless:
  # Left over from Qwen2's config.
  - max_window_layers
  - $('no_rope_layer_interval' if no_rope_layers else null)
  - $('*sliding_window' if layer_types or not use_sliding_window else null)

let:
  # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
  rotated: $(no_rope_layers[layer] if no_rope_layers else (layer + 1) % no_rope_layer_interval != 0)
  windowed: $(listed_as_sliding if layer_types else use_sliding_window and sliding_window is not null and not rotated)

ops:
  attention: {rope: $(rope if rotated else null)}
