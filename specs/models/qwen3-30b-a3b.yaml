# Weights: Qwen/Qwen3-30B-A3B
version: 1
hidden: 2048
vocab: 151936
context: 40960

ops:
  attention_norm: {op: rms_norm, eps: 1e-6}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention: {op: attention, heads: 32, kv_heads: 4, head_dim: 128, qk_norm: {eps: 1e-6}, rope: {theta: 1e6}}
  experts: {op: moe, experts: 128, width: 768, router: {top_k: 8}}

layer_types:
  sparse: [residual: [attention_norm, attention], residual: [experts_norm, experts]]

input: [{op: embedding}]
layers: {type: sparse, count: 48}
output: [final_norm, {op: lm_head}]
checkpoint: qwen-moe
