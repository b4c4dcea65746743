extends: llama
tensors:
  layers.{layer}.experts_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.experts.router: model.layers.{layer}.block_sparse_moe.router.layer
  layers.{layer}.experts.gate|up:
    from: model.layers.{layer}.block_sparse_moe.input_linear
    split: end_to_end
  layers.{layer}.experts.down: model.layers.{layer}.block_sparse_moe.output_linear
