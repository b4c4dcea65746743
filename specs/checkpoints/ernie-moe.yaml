extends: cohere2-moe
tensors:
  layers.{layer}.experts.router.selection_bias:
    from: model.layers.{layer}.mlp.moe_statics.e_score_correction_bias
    aliases: ["model.layers.{layer}.mlp.gate.moe_statics.e_score_correction_bias"]
    reshape: true
    saved_shape: [1, -1]
# These layers draft tokens for speculative decoding.
ignore: ["model.mtp_*"]
