# Qwen3-8B with its attention and MLP written out. `specjit bench` gives it the times of the bundled `qwen3-8b`.
version: 1
hidden: 4096
vocab: 151936
context: 40960

define:
  my_attention:
    fields: {heads: required, kv_heads: required, head_dim: required}
    equations:
      q: linear(x, [heads, head_dim])
      k: linear(x, [kv_heads, head_dim])
      v: linear(x, [kv_heads, head_dim])
      q_norm: rms_norm(q, eps=1e-6)
      k_norm: rms_norm(k, eps=1e-6)
      mixed: attend(rope(q_norm, theta=1e6), rope(k_norm, theta=1e6), v)
      out: linear(mixed, hidden)
  my_mlp:
    fields: {width: required}
    equations:
      gate: linear(x, width)
      up: linear(x, width)
      down: linear(silu(gate) * up, hidden)

ops:
  attention_norm: {op: rms_norm, eps: 1e-6}
  mlp_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention: {op: my_attention, heads: 32, kv_heads: 8, head_dim: 128}
  mlp: {op: my_mlp, width: 12288}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, mlp]]

input: [{op: embedding}]
layers: {type: dense, count: 36}
output: [final_norm, {op: lm_head}]
checkpoint: llama
