# Weights: meta-llama/Llama-3.1-8B
version: 1
hidden: 4096
vocab: 128256
context: 131072

ops:
  attention_norm: {op: rms_norm, eps: 1e-5}
  mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 32
    kv_heads: 8
    head_dim: 128
    rope: {theta: 500000, llama3: {factor: 8, original_context: 8192}}
  mlp: {op: mlp, width: 14336}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, mlp]]

input: [{op: embedding}]
layers: {type: dense, count: 32}
output: [final_norm, {op: lm_head}]
checkpoint: llama
