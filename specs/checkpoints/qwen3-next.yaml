# The rule for `delta_net.b|a` needs the number of key heads, so the family adds it.
extends: qwen2-moe
tensors:
  layers.{layer}.attention.q|gate:
    from: model.layers.{layer}.self_attn.q_proj
    split: per_head
  layers.{layer}.delta_net: model.layers.{layer}.linear_attn
  layers.{layer}.delta_net.q|k|v|z:
    from: model.layers.{layer}.linear_attn.in_proj_qkvz
    split: per_head
  layers.{layer}.delta_net.q_conv|k_conv|v_conv:
    from: model.layers.{layer}.linear_attn.conv1d
    reshape: true
    saved_shape: [-1, 1, -1]
    split: end_to_end
  layers.{layer}.delta_net.out: model.layers.{layer}.linear_attn.out_proj
# These draft tokens for speculative decoding.
ignore: ["mtp.*"]
