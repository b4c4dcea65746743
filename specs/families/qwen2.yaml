match: {model_type: qwen2}
extends: decoder

defaults:
  num_key_value_heads: 32
  max_position_embeddings: 32768
  use_sliding_window: false
  sliding_window: 4096
  max_window_layers: 28

harmless:
  - $(null if any_windowed else 'sliding_window')
  - $('max_window_layers' if layer_types or not use_sliding_window else null)

let:
  any_windowed: $(use_sliding_window
    and ('sliding_attention' in layer_types if layer_types else max_window_layers < num_hidden_layers))
  windowed: $(use_sliding_window and (listed_as_sliding if layer_types else layer >= max_window_layers))

ops:
  attention: {bias: [q, k, v]}

checkpoint: llama
