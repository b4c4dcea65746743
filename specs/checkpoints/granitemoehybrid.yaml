extends: granitemoe
tensors:
  layers.{layer}.mamba: model.layers.{layer}.mamba
  layers.{layer}.mamba.z|v|k|q|dt:
    from: model.layers.{layer}.mamba.in_proj
    split: end_to_end
  layers.{layer}.mamba.v_conv|k_conv|q_conv:
    from: model.layers.{layer}.mamba.conv1d
    reshape: true
    saved_shape: [-1, 1, -1]
    split: end_to_end
  layers.{layer}.mamba.norm:
    from: model.layers.{layer}.mamba.norm
    reshape: true
    saved_shape: [-1]
  layers.{layer}.mamba.out: model.layers.{layer}.mamba.out_proj
  layers.{layer}.mlp.gate|up:
    from: model.layers.{layer}.shared_mlp.input_linear
    split: end_to_end
  layers.{layer}.mlp.down: model.layers.{layer}.shared_mlp.output_linear
