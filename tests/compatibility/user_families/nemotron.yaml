# An ungated squared ReLU, and a layer norm whose weight is an offset from 1.
match: {model_type: nemotron}
extends: llama

supports:
  partial_rotary: null

ops:
  attention_norm: {op: layer_norm, eps: $norm_eps, bias: true, weight_offset: 1}
  mlp: {activation: $activation}
