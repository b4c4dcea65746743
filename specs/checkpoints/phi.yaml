extends: llama
tensors:
  layers.{layer}.attention.out: model.layers.{layer}.self_attn.dense
  layers.{layer}.attention.q_norm: model.layers.{layer}.self_attn.q_layernorm
  layers.{layer}.attention.k_norm: model.layers.{layer}.self_attn.k_layernorm
  layers.{layer}.mlp.up: model.layers.{layer}.mlp.fc1
  layers.{layer}.mlp.down: model.layers.{layer}.mlp.fc2
  output.final_norm: model.final_layernorm
