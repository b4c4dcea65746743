extends: llama
tensors:
  layers.{layer}.post_attention_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.mlp_norm: model.layers.{layer}.pre_feedforward_layernorm
  layers.{layer}.post_mlp_norm: model.layers.{layer}.post_feedforward_layernorm
ignore: ["*vision_tower.*", "*multi_modal_projector.*"]

layouts:
  text: {}
  multimodal: {prefix: language_model.}
  multimodal-nested: {rename: {model.: model.language_model.}}
