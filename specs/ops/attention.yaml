# Causal self-attention. docs/specs.md lists its fields.
equations:
  biased: "['q', 'k', 'v', 'out'] if bias is true else bias or []"
  q: linear(x, [heads, head_dim], bias='q' in biased)
  k: linear(x, [kv_heads or heads, head_dim], bias='k' in biased)
  v: linear(x, [kv_heads or heads, value_dim or head_dim], bias='v' in biased)
  q_norm: norm(q, **qk_norm) if qk_norm is not null else q
  k_norm: norm(k, **qk_norm) if qk_norm is not null else k
  q_clamp: clip(q_norm, -clamp, clamp) if clamp else q_norm
  k_clamp: clip(k_norm, -clamp, clamp) if clamp else k_norm
  v_clamp: clip(v, -clamp, clamp) if clamp else v
  q_rotary: rope(q_clamp, **rope) if rope is not null else q_clamp
  k_rotary: rope(k_clamp, **rope) if rope is not null else k_clamp
  v_scale: v_clamp * value_scale if value_scale != 1 else v_clamp
  attend: attend(q_rotary, k_rotary, v_scale, scale=scale, window=window, chunk=chunk, soft_cap=soft_cap, sinks=sinks)
  out: linear(attend, hidden, bias='out' in biased)
