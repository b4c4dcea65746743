# GPT-2's names, but its matrices are not transposed.
extends: gpt2
tensors:
  layers.{layer}.attention.q|k|v: {from: "transformer.h.{layer}.attn.c_attn", split: per_head}
  layers.{layer}.attention.out: transformer.h.{layer}.attn.c_proj
  layers.{layer}.mlp.up: transformer.h.{layer}.mlp.c_fc
  layers.{layer}.mlp.down: transformer.h.{layer}.mlp.c_proj
