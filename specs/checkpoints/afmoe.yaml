extends: cohere2-moe
tensors:
  layers.{layer}.attention.gate: model.layers.{layer}.self_attn.gate_proj
  layers.{layer}.post_attention_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.mlp_norm: model.layers.{layer}.pre_mlp_layernorm
  layers.{layer}.post_mlp_norm: model.layers.{layer}.post_mlp_layernorm
  layers.{layer}.experts.router: model.layers.{layer}.mlp.router.gate
  layers.{layer}.experts.router.selection_bias: model.layers.{layer}.mlp.expert_bias
