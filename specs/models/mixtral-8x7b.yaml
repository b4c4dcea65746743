# Weights: mistralai/Mixtral-8x7B-v0.1
version: 1
hidden: 4096
vocab: 32000
context: 32768

ops:
  attention_norm: {op: rms_norm, eps: 1e-5}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention: {op: attention, heads: 32, kv_heads: 8, head_dim: 128, rope: {theta: 1e6}}
  experts: {op: moe, experts: 8, width: 14336, router: {top_k: 2}}

layer_types:
  sparse: [residual: [attention_norm, attention], residual: [experts_norm, experts]]

input: [{op: embedding}]
layers: {type: sparse, count: 32}
output: [final_norm, {op: lm_head}]
checkpoint: mixtral
