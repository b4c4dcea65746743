match: {model_type: cohere}
extends: decoder

defaults:
  vocab_size: 256000
  hidden_size: 8192
  intermediate_size: 22528
  num_hidden_layers: 40
  num_attention_heads: 64
  max_position_embeddings: 8192
  layer_norm_eps: 1e-5
  tie_word_embeddings: true
  rope_theta: 5e5
  logit_scale: 0.0625
  use_qk_norm: false

# This is the tokenizer's limit.
harmless: [model_max_length]

let:
  rope_pairs: adjacent
  qk_norm: {op: layer_norm, eps: $layer_norm_eps, over: each_head}

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_eps}
  attention: {qk_norm: $(qk_norm if use_qk_norm else null)}

layer_types:
  dense: [residual: [attention_norm, sum: [attention, mlp]]]

output: [final_norm, {op: lm_head, tied: $tie_word_embeddings}, {op: scale, by: $logit_scale}]
checkpoint: llama
