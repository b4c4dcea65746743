match: {model_type: cohere2}
extends: cohere

defaults:
  rope_theta: 10000
  sliding_window: 4096
  sliding_window_pattern: 4
  position_embedding_type: rope_gptj
  rotary_pct: 1
  use_gated_activation: true
  use_parallel_block: true

# The publisher's config has these. transformers ignores them, and implements one value of each.
supports:
  position_embedding_type: [rope_gptj]
  rotary_pct: [1]
  use_gated_activation: [true]
  use_parallel_block: [true]
  use_qk_norm: [false]

harmless:
  # The publisher's names for what `layer_types` and `tie_word_embeddings` say, and a setting of its training.
  - layer_switch
  - order_of_interleaved_layers
  - use_embedding_sharing
  - use_parallel_embedding
  - $('*sliding_window_pattern' if layer_types else null)

let:
  windowed: $(listed_as_sliding if layer_types else (layer + 1) % sliding_window_pattern != 0)

ops:
  # Only the layers with a window rotate.
  attention: {rope: null}
  local: {rope: $rope}

layer_types:
  sliding: [residual: [attention_norm, sum: [local, mlp]]]
