match: {model_type: gpt2}
extends: decoder

defaults:
  hidden_size: $n_embd
  num_attention_heads: $n_head
  num_hidden_layers: $n_layer
  max_position_embeddings: $n_positions
  n_positions: 1024
  n_inner: $(4 * hidden_size)
  activation_function: gelu_new
  layer_norm_epsilon: 1e-5
  tie_word_embeddings: true
  scale_attn_weights: true
  scale_attn_by_inverse_layer_idx: false
  add_cross_attention: false

supports:
  add_cross_attention: [false]

# transformers ignores the first three. The last changes only rounding.
harmless: [n_ctx, n_special, intermediate_size, reorder_and_upcast_attn]

let:
  head_dim: $(hidden_size // num_attention_heads)
  hidden_act: $activation_function
  score_scale: $(null if scale_attn_weights else 1)

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_epsilon, bias: true}
  attention:
    kv_heads: null
    bias: true
    rope: null
    scale: $((score_scale or head_dim ** -0.5) / (layer + 1) if scale_attn_by_inverse_layer_idx else score_scale)
  mlp: {width: $n_inner, activation: $activation, bias: true}

input: [{op: embedding}, {op: learned_positions}]
checkpoint: gpt2
