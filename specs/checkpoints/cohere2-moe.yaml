extends: qwen-moe
tensors:
  layers.{layer}.shared_experts.gate: model.layers.{layer}.mlp.shared_experts.gate_proj
  layers.{layer}.shared_experts.up: model.layers.{layer}.mlp.shared_experts.up_proj
  layers.{layer}.shared_experts.down: model.layers.{layer}.mlp.shared_experts.down_proj
