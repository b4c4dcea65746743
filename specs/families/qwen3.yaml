match: {model_type: qwen3}
extends: qwen2

defaults:
  head_dim: 128

ops:
  attention: {bias: $attention_bias, qk_norm: {eps: $rms_norm_eps}}
