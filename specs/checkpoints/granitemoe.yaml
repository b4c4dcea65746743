extends: llama
tensors:
  layers.{layer}.experts_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.experts.router: model.layers.{layer}.block_sparse_moe.router.layer
  layers.{layer}.experts.gate|up:
    from: model.layers.{layer}.block_sparse_moe.input_linear
    split: end_to_end
  layers.{layer}.experts.down: model.layers.{layer}.block_sparse_moe.output_linear
  # The aliases are the names that transformers uses in memory.
  layers.{layer}.experts.router.weight:
    from: model.layers.{layer}.block_sparse_moe.router.layer.weight
    aliases: ["model.layers.{layer}.block_sparse_moe.router.weight"]
  layers.{layer}.experts.gate|up.weight:
    from: model.layers.{layer}.block_sparse_moe.input_linear.weight
    aliases: ["model.layers.{layer}.block_sparse_moe.experts.gate_up_proj"]
    split: end_to_end
  layers.{layer}.experts.down.weight:
    from: model.layers.{layer}.block_sparse_moe.output_linear.weight
    aliases: ["model.layers.{layer}.block_sparse_moe.experts.down_proj"]
