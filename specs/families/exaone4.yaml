match: {model_type: exaone4}
extends: olmo2

defaults:
  vocab_size: 102400
  hidden_size: 4096
  intermediate_size: 16384
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  sliding_window: 4096
  sliding_window_pattern: 4

harmless:
  - $('sliding_window_pattern' if layer_types or not sliding_window else null)

let:
  windowed: $(listed_as_sliding if layer_types else sliding_window and (layer + 1) % sliding_window_pattern != 0)

ops:
  # In a model that has a window, the layers without it do not rotate.
  attention: {bias: false, qk_norm: {eps: $rms_norm_eps}, rope: $(null if sliding_window else rope)}
  local: {rope: $rope}

layer_types:
  sliding: [residual: [local, post_attention_norm], residual: [mlp, post_mlp_norm]]
