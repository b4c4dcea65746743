extends: qwen-moe
# transformers reads `block_sparse_moe` and `mlp` alike.
layouts:
  per-expert:
    tensors:
      layers.{layer}.experts.router:
        from: model.layers.{layer}.block_sparse_moe.gate
        aliases: ["model.layers.{layer}.mlp.gate"]
      layers.{layer}.experts.gate:
        from: model.layers.{layer}.block_sparse_moe.experts.{expert}.w1
        aliases: ["model.layers.{layer}.mlp.experts.{expert}.w1"]
      layers.{layer}.experts.up:
        from: model.layers.{layer}.block_sparse_moe.experts.{expert}.w3
        aliases: ["model.layers.{layer}.mlp.experts.{expert}.w3"]
      layers.{layer}.experts.down:
        from: model.layers.{layer}.block_sparse_moe.experts.{expert}.w2
        aliases: ["model.layers.{layer}.mlp.experts.{expert}.w2"]
  fused:
    tensors:
      layers.{layer}.experts.router:
        from: model.layers.{layer}.mlp.gate
        aliases: ["model.layers.{layer}.block_sparse_moe.gate"]
      layers.{layer}.experts.gate|up.weight:
        from: model.layers.{layer}.mlp.experts.gate_up_proj
        aliases: ["model.layers.{layer}.block_sparse_moe.experts.gate_up_proj"]
        split: end_to_end
      layers.{layer}.experts.down.weight:
        from: model.layers.{layer}.mlp.experts.down_proj
        aliases: ["model.layers.{layer}.block_sparse_moe.experts.down_proj"]
