version: 1
name: phi3
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: rms_norm, eps: 0.05}
  mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 4
    kv_heads: 2
    head_dim: 16
    rope:
      theta: 100
      dims: 8
      longrope:
        short_factors: [1, 1, 1.1, 1.2]
        long_factors: [1, 2, 4, 8]
        original_context: 16
        magnitude: 1.4142135623730951
  local: {like: attention, as: attention, window: 6}
  mlp: {op: mlp, width: 80}

layer_types:
  sliding: [residual: [attention_norm, local], residual: [mlp_norm, mlp]]

input: [{op: embedding}]
layers: {pattern: [sliding], count: 2}
output: [final_norm, {op: lm_head}]
checkpoint: phi3
