extends: llama
tensors:
  input.per_layer_inputs.table: model.embed_tokens_per_layer
  input.per_layer_inputs.projection: model.per_layer_model_projection
  input.per_layer_inputs.norm: model.per_layer_projection_norm
  layers.{layer}.post_attention_norm: model.layers.{layer}.post_attention_layernorm
  layers.{layer}.mlp_norm: model.layers.{layer}.pre_feedforward_layernorm
  layers.{layer}.post_mlp_norm: model.layers.{layer}.post_feedforward_layernorm
  layers.{layer}.post_dense_norm: model.layers.{layer}.post_feedforward_layernorm_1
  layers.{layer}.post_experts_norm: model.layers.{layer}.post_feedforward_layernorm_2
  layers.{layer}.experts.norm: model.layers.{layer}.pre_feedforward_layernorm_2
  layers.{layer}.experts.router: model.layers.{layer}.router.proj
  layers.{layer}.experts.router.expert_scale: model.layers.{layer}.router.per_expert_scale
  layers.{layer}.experts.router_norm.weight: model.layers.{layer}.router.scale
  layers.{layer}.experts.gate|up.weight:
    from: model.layers.{layer}.experts.gate_up_proj
    split: end_to_end
  layers.{layer}.experts.down.weight: model.layers.{layer}.experts.down_proj
  layers.{layer}.per_layer.gate: model.layers.{layer}.per_layer_input_gate
  layers.{layer}.per_layer.down: model.layers.{layer}.per_layer_projection
  layers.{layer}.post_per_layer_norm: model.layers.{layer}.post_per_layer_input_norm
  layers.{layer}.layer_scale.weight:
    from: model.layers.{layer}.layer_scalar
    reshape: true
    saved_shape: [1]
# The text model alone lacks this prefix, and loads all the same.
rename: {model.: model.language_model.}
ignore: ["*vision_tower.*", "*audio_tower.*", "*embed_vision.*", "*embed_audio.*", "*vision_embedder.*"]

layouts:
  fused: {}
  # Quantised checkpoints give each expert modules of its own.
  per-expert:
    tensors:
      layers.{layer}.experts.gate: model.layers.{layer}.experts.{expert}.gate_proj
      layers.{layer}.experts.up: model.layers.{layer}.experts.{expert}.up_proj
      layers.{layer}.experts.down: model.layers.{layer}.experts.{expert}.down_proj
