version: 1
name: gemma3_text
hidden: 64
vocab: 96
context: 256

ops:
  attention_norm: {op: rms_norm, eps: 0.05, weight_offset: 1}
  mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: 4
    kv_heads: 2
    head_dim: 24
    scale: 0.15811388300841897
    qk_norm: {eps: 0.05, weight_offset: 1}
    rope: {theta: 500, linear: {factor: 4}}
  local: {like: attention, as: attention, window: 6, rope: {theta: 20}}
  mlp: {op: mlp, width: 80, activation: geglu_tanh}
  post_attention_norm: {like: attention_norm}
  post_mlp_norm: {like: attention_norm}
  lm_head: {op: lm_head, tied: true}
  logit_cap: {op: soft_cap, at: 3}

layer_types:
  dense:
    - residual: [attention_norm, attention, post_attention_norm]
    - residual: [mlp_norm, mlp, post_mlp_norm]
  sliding:
    - residual: [attention_norm, local, post_attention_norm]
    - residual: [mlp_norm, mlp, post_mlp_norm]

input: [{op: embedding}, {op: scale, by: 8}]
layers: [{type: sliding, count: 2}, dense]
output: [final_norm, lm_head, logit_cap]
checkpoint: gemma
