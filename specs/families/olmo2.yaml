match: {model_type: olmo2}
extends: decoder

defaults:
  max_position_embeddings: 2048
  rms_norm_eps: 1e-5

ops:
  post_attention_norm: {like: attention_norm}
  post_mlp_norm: {like: attention_norm}
  attention: {qk_norm: {eps: $rms_norm_eps, over: projection}}

layer_types:
  dense: [residual: [attention, post_attention_norm], residual: [mlp, post_mlp_norm]]

checkpoint: olmo2
