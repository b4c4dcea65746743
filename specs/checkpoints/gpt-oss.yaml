extends: llama
tensors:
  layers.{layer}.attention.sinks: model.layers.{layer}.self_attn.sinks
  layers.{layer}.experts_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.experts.router: model.layers.{layer}.mlp.router
  layers.{layer}.experts.gate|up.bias:
    from: model.layers.{layer}.mlp.experts.gate_up_proj_bias
    split: alternating
  layers.{layer}.experts.down.bias: model.layers.{layer}.mlp.experts.down_proj_bias

layouts:
  mxfp4:
    tensors:
      layers.{layer}.experts.gate|up.weight:
        from: model.layers.{layer}.mlp.experts.gate_up_proj
        split: alternating
        mxfp4: {blocks: _blocks, scales: _scales}
      layers.{layer}.experts.down.weight:
        from: model.layers.{layer}.mlp.experts.down_proj
        mxfp4: {blocks: _blocks, scales: _scales}
  dense:
    tensors:
      layers.{layer}.experts.gate|up.weight:
        from: model.layers.{layer}.mlp.experts.gate_up_proj
        split: alternating
        transpose: true
      layers.{layer}.experts.down.weight:
        from: model.layers.{layer}.mlp.experts.down_proj
        transpose: true
