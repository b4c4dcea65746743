version: 1
name: gpt_oss
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: rms_norm, eps: 0.05}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 4
    kv_heads: 2
    head_dim: 24
    bias: true
    sinks: true
    rope:
      theta: 100
      yarn: {factor: 16, original_context: 16, beta_fast: 2, beta_slow: 0.2, truncate: false}
  local: {like: attention, as: attention, window: 6}
  experts:
    op: moe
    experts: 4
    width: 80
    router: {top_k: 2, bias: true}
    activation: {kind: swiglu, alpha: 1.2, clamp: 1.5, up_offset: 1}
    bias: true

layer_types:
  sliding: [residual: [attention_norm, local], residual: [experts_norm, experts]]
  full: [residual: [attention_norm, attention], residual: [experts_norm, experts]]

input: [{op: embedding}]
layers: {pattern: [sliding, full], count: 2}
output: [final_norm, {op: lm_head}]
checkpoint: gpt-oss
