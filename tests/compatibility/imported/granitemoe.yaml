version: 1
name: granitemoe
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: rms_norm, eps: 0.05}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention: {op: attention, heads: 4, kv_heads: 2, head_dim: 16, scale: 0.1, rope: {theta: 100}}
  experts: {op: moe, experts: 4, width: 80, router: {top_k: 2}}
  damping: {op: scale, by: 0.4}

layer_types:
  sparse:
    - residual: [attention_norm, attention, damping]
    - residual: [experts_norm, experts, damping]

input: [{op: embedding}, {op: scale, by: 3}]
layers: {pattern: [sparse], count: 2}
output: [final_norm, {op: lm_head, tied: true}, {op: scale, by: 0.5}]
checkpoint: granitemoe
