# Attention with Llama 4's query temperature, which rises every `period` positions, so that a long context does not
# flatten the softmax. `offset` is added to the position. `bias` is a flag, and the other fields are as in
# `attention`.
fields: {heads: required, kv_heads: null, head_dim: required, bias: false, rope: null, window: null, chunk: null,
  growth: required, period: required, offset: 0}
equations:
  q: linear(x, [heads, head_dim], bias=bias)
  k: linear(x, [kv_heads or heads, head_dim], bias=bias)
  v: linear(x, [kv_heads or heads, head_dim], bias=bias)
  q_rotary: rope(q, **rope) if rope is not null else q
  k_rotary: rope(k, **rope) if rope is not null else k
  temperature: 1 + growth * log1p((position + offset) // period)
  attend: attend(q_rotary * temperature, k_rotary, v, window=window, chunk=chunk)
  out: linear(attend, hidden, bias=bias)
