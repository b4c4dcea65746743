version: 1
name: mixtral
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: rms_norm, eps: 0.05}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention: {op: attention, heads: 4, kv_heads: 2, head_dim: 16, rope: {theta: 100}}
  local: {like: attention, as: attention, window: 6}
  experts: {op: moe, experts: 4, width: 80, router: {top_k: 2}}

layer_types:
  sliding_sparse: [residual: [attention_norm, local], residual: [experts_norm, experts]]

input: [{op: embedding}]
layers: {pattern: [sliding_sparse], count: 2}
output: [final_norm, {op: lm_head}]
checkpoint: mixtral
