match: {model_type: gemma2}
extends: decoder

defaults:
  vocab_size: 256000
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  max_position_embeddings: 8192
  hidden_activation: null
  query_pre_attn_scalar: 256
  sliding_window: 4096
  attn_logit_softcapping: 50
  final_logit_softcapping: 30
  tie_word_embeddings: true
  use_bidirectional_attention: false

supports:
  use_bidirectional_attention: [false, null]

# transformers reads `hidden_activation` and `sliding_window` instead.
harmless: [hidden_act, sliding_window_size]

let:
  hidden_act: $(hidden_activation or 'gelu_pytorch_tanh')
  windowed: $(listed_as_sliding if layer_types else layer % 2 == 0)

ops:
  attention_norm: {weight_offset: 1}
  post_attention_norm: {like: attention_norm}
  post_mlp_norm: {like: attention_norm}
  attention: {scale: $(query_pre_attn_scalar ** -0.5), soft_cap: $attn_logit_softcapping}
  lm_head: {op: lm_head, tied: $tie_word_embeddings}
  logit_cap: {op: soft_cap, at: $final_logit_softcapping}

layer_types:
  dense: [residual: [attention_norm, attention, post_attention_norm], residual: [mlp_norm, mlp, post_mlp_norm]]
  sliding: [residual: [attention_norm, local, post_attention_norm], residual: [mlp_norm, mlp, post_mlp_norm]]

input: [{op: embedding}, {op: scale, by: $(sqrt(hidden_size))}]
output: [final_norm, lm_head, $('logit_cap' if final_logit_softcapping else null)]
checkpoint: gemma
