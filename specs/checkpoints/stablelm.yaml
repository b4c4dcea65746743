extends: llama
tensors:
  layers.{layer}.attention.q_norm: model.layers.{layer}.self_attn.q_layernorm.norms.{index}
  layers.{layer}.attention.k_norm: model.layers.{layer}.self_attn.k_layernorm.norms.{index}
