extends: qwen-moe
tensors:
  layers.{layer}.shared_expert.expert.gate: model.layers.{layer}.mlp.shared_expert.gate_proj
  layers.{layer}.shared_expert.expert.up: model.layers.{layer}.mlp.shared_expert.up_proj
  layers.{layer}.shared_expert.expert.down: model.layers.{layer}.mlp.shared_expert.down_proj
  layers.{layer}.shared_expert.switch: model.layers.{layer}.mlp.shared_expert_gate
