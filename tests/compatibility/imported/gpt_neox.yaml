version: 1
name: gpt_neox
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: layer_norm, eps: 0.05, bias: true}
  mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 4
    kv_heads: 4
    head_dim: 16
    bias: true
    rope: {theta: 100, dims: 8}
  mlp: {op: mlp, width: 80, activation: relu, bias: true}

layer_types:
  parallel: [residual: [sum: [[attention_norm, attention], [mlp_norm, mlp]]]]

input: [{op: embedding}]
layers: {pattern: [parallel], count: 2}
output: [final_norm, {op: lm_head}]
checkpoint: gpt-neox
