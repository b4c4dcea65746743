tensors:
  input.embedding: gpt_neox.embed_in
  layers.{layer}.attention_norm: gpt_neox.layers.{layer}.input_layernorm
  layers.{layer}.attention.q|k|v:
    from: gpt_neox.layers.{layer}.attention.query_key_value
    split: per_head
  layers.{layer}.attention.out: gpt_neox.layers.{layer}.attention.dense
  layers.{layer}.mlp_norm: gpt_neox.layers.{layer}.post_attention_layernorm
  layers.{layer}.mlp.up: gpt_neox.layers.{layer}.mlp.dense_h_to_4h
  layers.{layer}.mlp.down: gpt_neox.layers.{layer}.mlp.dense_4h_to_h
  output.final_norm: gpt_neox.final_layer_norm
  output.lm_head: embed_out
# Older checkpoints also store the causal mask and the rotary frequencies.
ignore: ["*.attention.bias", "*.attention.masked_bias", "*.rotary_emb.inv_freq"]
