extends: llama
tensors:
  layers.{layer}.mlp.up: model.layers.{layer}.mlp.fc1
  layers.{layer}.mlp.down: model.layers.{layer}.mlp.fc2
