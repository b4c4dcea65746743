tensors:
  input.embedding: model.decoder.embed_tokens
  input.project_in.out: model.decoder.project_in
  # The table starts with two rows that no position uses.
  input.learned_positions: {from: model.decoder.embed_positions, slice: {start: 2}}
  layers.{layer}.attention_norm: model.decoder.layers.{layer}.self_attn_layer_norm
  layers.{layer}.attention.q: model.decoder.layers.{layer}.self_attn.q_proj
  layers.{layer}.attention.k: model.decoder.layers.{layer}.self_attn.k_proj
  layers.{layer}.attention.v: model.decoder.layers.{layer}.self_attn.v_proj
  layers.{layer}.attention.out: model.decoder.layers.{layer}.self_attn.out_proj
  layers.{layer}.mlp_norm: model.decoder.layers.{layer}.final_layer_norm
  layers.{layer}.mlp.up: model.decoder.layers.{layer}.fc1
  layers.{layer}.mlp.down: model.decoder.layers.{layer}.fc2
  output.final_norm: model.decoder.final_layer_norm
  output.project_out.out: model.decoder.project_out
  output.lm_head: lm_head
