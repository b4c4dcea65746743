extends: llama
tensors:
  layers.{layer}.experts_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.experts.router: model.layers.{layer}.mlp.gate

layouts:
  per-expert:
    tensors:
      layers.{layer}.experts.gate: model.layers.{layer}.mlp.experts.{expert}.gate_proj
      layers.{layer}.experts.up: model.layers.{layer}.mlp.experts.{expert}.up_proj
      layers.{layer}.experts.down: model.layers.{layer}.mlp.experts.{expert}.down_proj
  fused:
    tensors:
      layers.{layer}.experts.gate|up.weight:
        from: model.layers.{layer}.mlp.experts.gate_up_proj
        split: end_to_end
      layers.{layer}.experts.down.weight: model.layers.{layer}.mlp.experts.down_proj
