tensors:
  input.embedding: transformer.wte
  layers.{layer}.attention_norm: transformer.h.{layer}.ln_1
  layers.{layer}.attention.q: transformer.h.{layer}.attn.q_proj
  layers.{layer}.attention.k: transformer.h.{layer}.attn.k_proj
  layers.{layer}.attention.v: transformer.h.{layer}.attn.v_proj
  layers.{layer}.attention.out: transformer.h.{layer}.attn.out_proj
  layers.{layer}.mlp.up: transformer.h.{layer}.mlp.fc_in
  layers.{layer}.mlp.down: transformer.h.{layer}.mlp.fc_out
  output.final_norm: transformer.ln_f
  output.lm_head: lm_head
# Older checkpoints also store the causal mask.
ignore: ["*.attn.bias", "*.attn.masked_bias"]
