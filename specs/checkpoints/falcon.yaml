# Parallel branches with a norm each have the names `ln_attn` and `ln_mlp`.
tensors:
  input.embedding: transformer.word_embeddings
  layers.{layer}.attention_norm:
    from: transformer.h.{layer}.input_layernorm
    aliases: ["transformer.h.{layer}.ln_attn"]
  layers.{layer}.attention.q|k|v:
    from: transformer.h.{layer}.self_attention.query_key_value
    split: per_head
  layers.{layer}.attention.out: transformer.h.{layer}.self_attention.dense
  layers.{layer}.mlp_norm:
    from: transformer.h.{layer}.post_attention_layernorm
    aliases: ["transformer.h.{layer}.ln_mlp"]
  layers.{layer}.mlp.up: transformer.h.{layer}.mlp.dense_h_to_4h
  layers.{layer}.mlp.down: transformer.h.{layer}.mlp.dense_4h_to_h
  output.final_norm: transformer.ln_f
  output.lm_head: lm_head
