extends: llama
tensors:
  layers.{layer}.mlp.gate|up:
    from: model.layers.{layer}.mlp.gate_up_proj
    split: end_to_end
  layers.{layer}.post_attention_norm: model.layers.{layer}.post_self_attn_layernorm
  layers.{layer}.post_mlp_norm: model.layers.{layer}.post_mlp_layernorm
