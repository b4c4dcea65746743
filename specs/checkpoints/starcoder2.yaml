extends: llama
tensors:
  layers.{layer}.mlp.up: model.layers.{layer}.mlp.c_fc
  layers.{layer}.mlp.down: model.layers.{layer}.mlp.c_proj
