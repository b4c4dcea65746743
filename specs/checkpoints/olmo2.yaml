extends: llama
tensors:
  layers.{layer}.post_attention_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.post_mlp_norm: model.layers.{layer}.post_feedforward_layernorm
