extends: qwen-moe
tensors:
  layers.{layer}.attention.sinks:
    from: model.layers.{layer}.self_attn.attention_sink_bias
    aliases: ["model.layers.{layer}.self_attn.sinks"]
  layers.{layer}.experts.router.selection_bias: model.layers.{layer}.mlp.gate.e_score_correction_bias
# These layers draft tokens for speculative decoding.
ignore: ["model.mtp.*"]
