match: {model_type: gptj}
extends: gpt2

defaults:
  vocab_size: 50400
  n_embd: 4096
  n_layer: 28
  n_head: 16
  n_positions: 2048
  tie_word_embeddings: false
  rotary_dim: 64
  rotary: true

# The publisher's config has these. transformers ignores them, and implements one value of each.
supports:
  rotary: [true]
  scale_attn_weights: [true]

ops:
  attention: {bias: false, scale: null, rope: {dims: $rotary_dim, pairs: adjacent}}

layer_types:
  dense: [residual: [attention_norm, sum: [attention, mlp]]]

input: [{op: embedding}]
output: [final_norm, {op: lm_head, tied: $tie_word_embeddings, bias: true}]
checkpoint: gptj
