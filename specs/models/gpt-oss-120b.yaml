# Weights: openai/gpt-oss-120b
version: 1
hidden: 2880
vocab: 201088
context: 131072

ops:
  attention_norm: {op: rms_norm, eps: 1e-5}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  global:
    op: attention
    as: attention
    heads: 64
    kv_heads: 8
    head_dim: 64
    bias: true
    sinks: true
    rope: {theta: 150000, yarn: {factor: 32, original_context: 4096, truncate: false}}
  local: {like: global, window: 128}
  experts:
    op: moe
    experts: 128
    width: 2880
    bias: true
    format: mxfp4
    router: {top_k: 4, bias: true}
    activation: {kind: swiglu, alpha: 1.702, clamp: 7, up_offset: 1}

layer_types:
  sliding: [residual: [attention_norm, local], residual: [experts_norm, experts]]
  full: [residual: [attention_norm, global], residual: [experts_norm, experts]]

input: [{op: embedding}]
layers: {pattern: [sliding, full], count: 36}
output: [final_norm, {op: lm_head}]
checkpoint: gpt-oss
