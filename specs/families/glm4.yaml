match: {model_type: glm4}
extends: glm

ops:
  post_attention_norm: {like: attention_norm}
  post_mlp_norm: {like: attention_norm}

layer_types:
  dense: [residual: [attention_norm, attention, post_attention_norm], residual: [mlp_norm, mlp, post_mlp_norm]]
