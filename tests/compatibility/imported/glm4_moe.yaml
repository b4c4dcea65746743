version: 1
name: glm4_moe
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: rms_norm, eps: 0.05}
  mlp_norm: {like: attention_norm}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 4
    kv_heads: 2
    head_dim: 24
    bias: [q, k, v]
    qk_norm: {eps: 0.05}
    rope: {theta: 100, dims: 12}
  mlp: {op: mlp, width: 80}
  experts:
    op: moe
    experts: 8
    width: 24
    router:
      top_k: 3
      score: sigmoid
      selection_bias: true
      groups: {count: 4, keep: 2}
      scale: 2.5
  shared_experts: {op: mlp, width: 48}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, mlp]]
  shared:
    - residual: [attention_norm, attention]
    - residual: [experts_norm, sum: [[experts], [shared_experts]]]

input: [{op: embedding}]
layers: {pattern: [dense, shared], count: 2}
output: [final_norm, {op: lm_head}]
checkpoint: glm4-moe
