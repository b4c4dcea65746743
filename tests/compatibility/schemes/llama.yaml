tensors:
  input.embedding: model.embed_tokens
  layers.{layer}.attention_norm: model.layers.{layer}.input_layernorm
  layers.{layer}.attention.q: model.layers.{layer}.self_attn.q_proj
  layers.{layer}.attention.k: model.layers.{layer}.self_attn.k_proj
  layers.{layer}.attention.v: model.layers.{layer}.self_attn.v_proj
  layers.{layer}.attention.out: model.layers.{layer}.self_attn.o_proj
  layers.{layer}.attention.q_norm: model.layers.{layer}.self_attn.q_norm
  layers.{layer}.attention.k_norm: model.layers.{layer}.self_attn.k_norm
  layers.{layer}.mlp_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.mlp.gate: model.layers.{layer}.mlp.gate_proj
  layers.{layer}.mlp.up: model.layers.{layer}.mlp.up_proj
  layers.{layer}.mlp.down: model.layers.{layer}.mlp.down_proj
  output.final_norm: model.norm
  output.lm_head: lm_head
ignore: ["*.rotary_emb.inv_freq"]
