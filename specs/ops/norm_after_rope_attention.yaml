# Attention whose queries and keys are normalised after they are rotated. `bias` is a flag, and the other fields are
# as in `attention`.
fields: {heads: required, kv_heads: null, head_dim: required, bias: false, rope: required, qk_norm: required,
  window: null, chunk: null}
equations:
  q: linear(x, [heads, head_dim], bias=bias)
  k: linear(x, [kv_heads or heads, head_dim], bias=bias)
  v: linear(x, [kv_heads or heads, head_dim], bias=bias)
  q_norm: norm(rope(q, **rope), **qk_norm)
  k_norm: norm(rope(k, **rope), **qk_norm)
  attend: attend(q_norm, k_norm, v, window=window, chunk=chunk)
  out: linear(attend, hidden, bias=bias)
