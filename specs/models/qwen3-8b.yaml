# Weights: Qwen/Qwen3-8B
version: 1
hidden: 4096
vocab: 151936
context: 40960

ops:
  attention_norm: {op: rms_norm, eps: 1e-6}
  mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention: {op: attention, heads: 32, kv_heads: 8, head_dim: 128, qk_norm: {eps: 1e-6}, rope: {theta: 1e6}}
  mlp: {op: mlp, width: 12288}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, mlp]]

input: [{op: embedding}]
layers: {type: dense, count: 36}
output: [final_norm, {op: lm_head}]
checkpoint: llama
