extends: qwen3.5
tensors:
  layers.{layer}.attention.indexer.q|k:
    from: model.layers.{layer}.self_attn.indexer.index_qk_proj
    split: end_to_end
  layers.{layer}.attention.indexer.q_norm: model.layers.{layer}.self_attn.indexer.q_layernorm
  layers.{layer}.attention.indexer.k_norm: model.layers.{layer}.self_attn.indexer.k_layernorm
  layers.{layer}.mixer_input.norm:
    from: model.layers.{layer}.attn_hyper_connection.hc_norm
    reshape: true
    saved_shape: [-1]
  layers.{layer}.mixer_input.down: model.layers.{layer}.attn_hyper_connection.input_mix_weight_down
  layers.{layer}.mixer_input.up: model.layers.{layer}.attn_hyper_connection.input_mix_weight_up
  layers.{layer}.mixer_input.write: model.layers.{layer}.attn_hyper_connection.block_inject_weight
  layers.{layer}.mlp_input.norm:
    from: model.layers.{layer}.mlp_hyper_connection.hc_norm
    reshape: true
    saved_shape: [-1]
  layers.{layer}.mlp_input.down: model.layers.{layer}.mlp_hyper_connection.input_mix_weight_down
  layers.{layer}.mlp_input.up: model.layers.{layer}.mlp_hyper_connection.input_mix_weight_up
  layers.{layer}.mlp_input.write: model.layers.{layer}.mlp_hyper_connection.block_inject_weight
  output.final_input.norm:
    from: model.hyper_connection_mixer.hc_norm
    reshape: true
    saved_shape: [-1]
  output.final_input.down: model.hyper_connection_mixer.input_mix_weight_down
  output.final_input.up: model.hyper_connection_mixer.input_mix_weight_up
