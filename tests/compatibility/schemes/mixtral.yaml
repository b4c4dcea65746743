extends: qwen-moe
layouts:
  per-expert:
    tensors:
      layers.{layer}.experts.router: model.layers.{layer}.block_sparse_moe.gate
      layers.{layer}.experts.gate: model.layers.{layer}.block_sparse_moe.experts.{expert}.w1
      layers.{layer}.experts.up: model.layers.{layer}.block_sparse_moe.experts.{expert}.w3
      layers.{layer}.experts.down: model.layers.{layer}.block_sparse_moe.experts.{expert}.w2
