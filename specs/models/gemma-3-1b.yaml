# Weights: google/gemma-3-1b-it
version: 1
hidden: 1152
vocab: 262144
context: 32768

ops:
  attention_norm: {op: rms_norm, eps: 1e-6, weight_offset: 1}
  post_attention_norm: {like: attention_norm}
  mlp_norm: {like: attention_norm}
  post_mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  global:
    op: attention
    as: attention
    heads: 4
    kv_heads: 1
    head_dim: 256
    scale: 0.0625
    qk_norm: {eps: 1e-6, weight_offset: 1}
    rope: {theta: 1e6}
  local: {like: global, window: 512, rope: {theta: 10000}}
  mlp: {op: mlp, width: 6912, activation: geglu_tanh}

layer_types:
  sliding: [residual: [attention_norm, local, post_attention_norm], residual: [mlp_norm, mlp, post_mlp_norm]]
  full: [residual: [attention_norm, global, post_attention_norm], residual: [mlp_norm, mlp, post_mlp_norm]]

input: [{op: embedding}, {op: scale, by: 33.94112549695428}]  # The square root of `hidden`.
layers: {pattern: [sliding, sliding, sliding, sliding, sliding, full], count: 26}
output: [final_norm, {op: lm_head, tied: true}]
checkpoint: gemma
