match: {model_type: olmo3}
extends: olmo2

defaults:
  vocab_size: 50304
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  sliding_window: 4096
  rope_theta: 5e5

supports:
  rope_per_layer_type: null

harmless:
  - $('*sliding_*' if layer_types and 'sliding_attention' not in layer_types else null)

let:
  windowed: $(listed_as_sliding if layer_types else (layer + 1) % 4 != 0)
  rope_config: $(rope_scaling or rope_parameters.full_attention)
  theta: $(rope_config.rope_theta or rope_parameters.full_attention.rope_theta or rope_theta)

ops:
  # As in transformers, `rope_scaling` and a top-level `rope_theta` reach only the layers without a window.
  local:
    let:
      rope_config: $(rope_parameters.sliding_attention)
      theta: $(rope_parameters.sliding_attention.rope_theta or 5e5)
    rope: $rope

layer_types:
  sliding: [residual: [local, post_attention_norm], residual: [mlp, post_mlp_norm]]
