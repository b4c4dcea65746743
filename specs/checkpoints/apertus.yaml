extends: llama
tensors:
  layers.{layer}.attention_norm: model.layers.{layer}.attention_layernorm
  layers.{layer}.mlp_norm: model.layers.{layer}.feedforward_layernorm
  layers.{layer}.mlp.alpha_p: model.layers.{layer}.mlp.act_fn.alpha_p
  layers.{layer}.mlp.alpha_n: model.layers.{layer}.mlp.act_fn.alpha_n
  layers.{layer}.mlp.beta: model.layers.{layer}.mlp.act_fn.beta
  layers.{layer}.mlp.eps: model.layers.{layer}.mlp.act_fn.eps
