extends: deepseek
tensors:
  layers.{layer}.delta_net.q: model.layers.{layer}.self_attn.q_proj
  layers.{layer}.delta_net.k: model.layers.{layer}.self_attn.k_proj
  layers.{layer}.delta_net.v: model.layers.{layer}.self_attn.v_proj
  layers.{layer}.delta_net.b: model.layers.{layer}.self_attn.b_proj
  layers.{layer}.delta_net.norm: model.layers.{layer}.self_attn.o_norm
  layers.{layer}.delta_net.gate_down: model.layers.{layer}.self_attn.g_a_proj
  layers.{layer}.delta_net.gate: model.layers.{layer}.self_attn.g_b_proj
  layers.{layer}.delta_net.out: model.layers.{layer}.self_attn.o_proj

layouts:
  per-expert:
    tensors:
      layers.{layer}.delta_net.q_conv:
        from: model.layers.{layer}.self_attn.q_conv1d
        reshape: true
        saved_shape: [-1, 1, -1]
      layers.{layer}.delta_net.k_conv:
        from: model.layers.{layer}.self_attn.k_conv1d
        reshape: true
        saved_shape: [-1, 1, -1]
      layers.{layer}.delta_net.v_conv:
        from: model.layers.{layer}.self_attn.v_conv1d
        reshape: true
        saved_shape: [-1, 1, -1]
      layers.{layer}.delta_net.forget_down: model.layers.{layer}.self_attn.f_a_proj
      layers.{layer}.delta_net.forget: model.layers.{layer}.self_attn.f_b_proj
      layers.{layer}.delta_net.dt_bias:
        from: model.layers.{layer}.self_attn.dt_bias
        reshape: true
        saved_shape: [-1]
      layers.{layer}.delta_net.A_log:
        from: model.layers.{layer}.self_attn.A_log
        reshape: true
        saved_shape: [1, 1, -1, 1]
      layers.{layer}.experts.router: model.layers.{layer}.block_sparse_moe.gate
      layers.{layer}.experts.router.selection_bias: model.layers.{layer}.block_sparse_moe.gate.e_score_correction_bias
      layers.{layer}.experts.gate: model.layers.{layer}.block_sparse_moe.experts.{expert}.w1
      layers.{layer}.experts.up: model.layers.{layer}.block_sparse_moe.experts.{expert}.w3
      layers.{layer}.experts.down: model.layers.{layer}.block_sparse_moe.experts.{expert}.w2
      layers.{layer}.shared_experts.gate: model.layers.{layer}.block_sparse_moe.shared_experts.gate_proj
      layers.{layer}.shared_experts.up: model.layers.{layer}.block_sparse_moe.shared_experts.up_proj
      layers.{layer}.shared_experts.down: model.layers.{layer}.block_sparse_moe.shared_experts.down_proj
      # transformers saves the plain MLPs under the experts' name.
      layers.{layer}.mlp.gate:
        from: model.layers.{layer}.mlp.gate_proj
        aliases: ["model.layers.{layer}.block_sparse_moe.gate_proj"]
      layers.{layer}.mlp.up:
        from: model.layers.{layer}.mlp.up_proj
        aliases: ["model.layers.{layer}.block_sparse_moe.up_proj"]
      layers.{layer}.mlp.down:
        from: model.layers.{layer}.mlp.down_proj
        aliases: ["model.layers.{layer}.block_sparse_moe.down_proj"]
  fused:
    tensors:
      layers.{layer}.delta_net.q_conv|k_conv|v_conv:
        from: model.layers.{layer}.self_attn.conv1d
        reshape: true
        saved_shape: [-1, 1, -1]
        split: end_to_end
      layers.{layer}.delta_net.forget_down: model.layers.{layer}.self_attn.forget_gate.f_a_proj
      layers.{layer}.delta_net.forget: model.layers.{layer}.self_attn.forget_gate.f_b_proj
      layers.{layer}.delta_net.dt_bias:
        from: model.layers.{layer}.self_attn.forget_gate.dt_bias
        reshape: true
        saved_shape: [-1]
      layers.{layer}.delta_net.A_log:
        from: model.layers.{layer}.self_attn.forget_gate.A_log
        reshape: true
        saved_shape: [1, 1, -1, 1]
