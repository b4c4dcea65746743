extends: mixtral
layouts:
  per-expert:
    tensors:
      layers.{layer}.experts.router.selection_bias: &selection_bias
        from: model.layers.{layer}.block_sparse_moe.e_score_correction_bias
        aliases: ["model.layers.{layer}.mlp.e_score_correction_bias"]
  fused:
    tensors:
      layers.{layer}.experts.router.selection_bias: *selection_bias
