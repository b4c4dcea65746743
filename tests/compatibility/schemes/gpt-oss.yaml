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
  mlx:
    packed: {scales: scales, offsets: biases}
    tensors:
      layers.{layer}.experts.gate: model.layers.{layer}.mlp.experts.gate_proj
      layers.{layer}.experts.up: model.layers.{layer}.mlp.experts.up_proj
      layers.{layer}.experts.down: model.layers.{layer}.mlp.experts.down_proj
  original:
    tensors:
      input.embedding: embedding
      layers.{layer}.attention_norm.weight: block.{layer}.attn.norm.scale
      layers.{layer}.attention.q|k|v:
        from: block.{layer}.attn.qkv
        split: end_to_end
      layers.{layer}.attention.out: block.{layer}.attn.out
      layers.{layer}.attention.sinks: block.{layer}.attn.sinks
      layers.{layer}.experts_norm.weight: block.{layer}.mlp.norm.scale
      layers.{layer}.experts.router: block.{layer}.mlp.gate
      layers.{layer}.experts.gate|up.weight:
        from: block.{layer}.mlp.mlp1_weight
        split: alternating
        mxfp4: {blocks: .blocks, scales: .scales}
      layers.{layer}.experts.gate|up.bias:
        from: block.{layer}.mlp.mlp1_bias
        split: alternating
      layers.{layer}.experts.down.weight:
        from: block.{layer}.mlp.mlp2_weight
        mxfp4: {blocks: .blocks, scales: .scales}
      layers.{layer}.experts.down.bias: block.{layer}.mlp.mlp2_bias
      output.final_norm.weight: norm.scale
      output.lm_head: unembedding
