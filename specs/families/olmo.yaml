match: {model_type: olmo}
extends: decoder

defaults:
  vocab_size: 50304
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
  clip_qkv: null

ops:
  attention_norm: {op: layer_norm, eps: 1e-5, weight: false}
  attention: {clamp: $clip_qkv}

checkpoint: llama
