extends: llama
tensors:
  layers.{layer}.attention_norm: model.layers.{layer}.operator_norm
  layers.{layer}.attention.q_norm: model.layers.{layer}.self_attn.q_layernorm
  layers.{layer}.attention.k_norm: model.layers.{layer}.self_attn.k_layernorm
  layers.{layer}.attention.out: model.layers.{layer}.self_attn.out_proj
  layers.{layer}.conv.in_gate|out_gate|v:
    from: model.layers.{layer}.conv.in_proj
    split: end_to_end
  layers.{layer}.conv.conv:
    from: model.layers.{layer}.conv.conv
    reshape: true
    saved_shape: [-1, 1, -1]
  layers.{layer}.conv.out: model.layers.{layer}.conv.out_proj
  layers.{layer}.mlp_norm: model.layers.{layer}.ffn_norm
  layers.{layer}.mlp.gate: model.layers.{layer}.feed_forward.w1
  layers.{layer}.mlp.up: model.layers.{layer}.feed_forward.w3
  layers.{layer}.mlp.down: model.layers.{layer}.feed_forward.w2
  layers.{layer}.experts_norm: model.layers.{layer}.ffn_norm
  layers.{layer}.experts.router: model.layers.{layer}.feed_forward.gate
  layers.{layer}.experts.router.selection_bias: model.layers.{layer}.feed_forward.expert_bias
  output.final_norm: model.embedding_norm
ignore: ["*vision_tower.*", "*multi_modal_projector.*"]

layouts:
  per-expert:
    tensors:
      layers.{layer}.experts.gate: model.layers.{layer}.feed_forward.experts.{expert}.w1
      layers.{layer}.experts.up: model.layers.{layer}.feed_forward.experts.{expert}.w3
      layers.{layer}.experts.down: model.layers.{layer}.feed_forward.experts.{expert}.w2
  fused:
    tensors:
      layers.{layer}.experts.gate|up.weight:
        from: model.layers.{layer}.feed_forward.experts.gate_up_proj
        split: end_to_end
      layers.{layer}.experts.down.weight: model.layers.{layer}.feed_forward.experts.down_proj
  multimodal: {rename: {model.: model.language_model.}}
