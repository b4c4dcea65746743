extends: llama
tensors:
  layers.{layer}.attention.q|k|v:
    from: model.layers.{layer}.self_attn.qkv_proj
    split: end_to_end
  layers.{layer}.mlp.gate|up:
    from: model.layers.{layer}.mlp.gate_up_proj
    split: end_to_end
