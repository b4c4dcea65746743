extends: qwen-moe
tensors:
  layers.{layer}.attention.q_norm: model.layers.{layer}.self_attn.query_layernorm
  layers.{layer}.attention.k_norm: model.layers.{layer}.self_attn.key_layernorm
  layers.{layer}.experts.router: model.layers.{layer}.mlp.gate.wg
  layers.{layer}.shared_experts.gate: model.layers.{layer}.mlp.shared_mlp.gate_proj
  layers.{layer}.shared_experts.up: model.layers.{layer}.mlp.shared_mlp.up_proj
  layers.{layer}.shared_experts.down: model.layers.{layer}.mlp.shared_mlp.down_proj
