extends: qwen-moe
tensors:
  layers.{layer}.experts.router.selection_bias: model.layers.{layer}.mlp.gate.e_score_correction_bias
  layers.{layer}.shared_experts.gate: model.layers.{layer}.mlp.shared_experts.gate_proj
  layers.{layer}.shared_experts.up: model.layers.{layer}.mlp.shared_experts.up_proj
  layers.{layer}.shared_experts.down: model.layers.{layer}.mlp.shared_experts.down_proj
# A layer after the last one drafts tokens for speculative decoding.
ignore: ["model.layers.{layers}.*"]
