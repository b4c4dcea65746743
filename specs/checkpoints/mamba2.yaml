tensors:
  input.embedding: {from: backbone.embeddings, aliases: [backbone.embedding]}
  layers.{layer}.norm: backbone.layers.{layer}.norm
  layers.{layer}.mamba: backbone.layers.{layer}.mixer
  layers.{layer}.mamba.z|v|k|q|dt:
    from: backbone.layers.{layer}.mixer.in_proj
    split: end_to_end
  layers.{layer}.mamba.v_conv|k_conv|q_conv:
    from: backbone.layers.{layer}.mixer.conv1d
    reshape: true
    saved_shape: [-1, 1, -1]
    split: end_to_end
  layers.{layer}.mamba.norm:
    from: backbone.layers.{layer}.mixer.norm
    reshape: true
    saved_shape: [-1]
  layers.{layer}.mamba.out: backbone.layers.{layer}.mixer.out_proj
  output.final_norm: backbone.norm_f
  output.lm_head: lm_head
