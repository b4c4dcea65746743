tensors:
  input.embedding: transformer.wte
  input.learned_positions: transformer.wpe
  layers.{layer}.attention_norm: transformer.h.{layer}.ln_1
  layers.{layer}.attention.q|k|v: {from: "transformer.h.{layer}.attn.c_attn", split: end_to_end, transpose: true}
  layers.{layer}.attention.out: {from: "transformer.h.{layer}.attn.c_proj", transpose: true}
  layers.{layer}.mlp_norm: transformer.h.{layer}.ln_2
  layers.{layer}.mlp.up: {from: "transformer.h.{layer}.mlp.c_fc", transpose: true}
  layers.{layer}.mlp.down: {from: "transformer.h.{layer}.mlp.c_proj", transpose: true}
  output.final_norm: transformer.ln_f
  output.lm_head: lm_head
# Older checkpoints also store the causal mask.
ignore: ["*.attn.bias", "*.attn.masked_bias"]

layouts:
  prefixed: {}
  bare: {rename: {transformer.: ""}}
