match: {model_type: hunyuan_v1_dense}
extends: decoder

defaults:
  vocab_size: 290943
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
  rms_norm_eps: 1e-5
  attention_head_dim: $head_dim
  mlp_bias: false
  norm_type: rms
  use_qk_norm: true
  use_rotary_pos_emb: true
  use_cla: false
  use_mla: false

# The publisher's config has these. transformers ignores them, and implements one value of each.
supports:
  mlp_bias: [false]
  norm_type: [rms, hf_rms]
  use_qk_norm: [true]
  use_rotary_pos_emb: [true]
  use_cla: [false]
  use_mla: [false]

harmless:
  - $('attention_head_dim' if attention_head_dim == head_dim else null)
  # `alpha` leaves the settings of other scalings idle.
  - $('rope_*.factor' if ntk_alpha else null)
  - $('rope_*.beta_*' if ntk_alpha else null)
  - $('rope_*.mscale*' if ntk_alpha else null)
  # The publisher's norms, its shared KV (`use_cla`), its classifier, its tokens and its images.
  - norm_type
  - cla_share_factor
  - add_classification_head
  - class_num
  - dense_list
  - pool_type
  - org_vocab_size
  - "*_id"
  - anyres_*
  - vit_*
  - num_media_embeds
  - skip_cls_token

let:
  # With `alpha`, the type `dynamic` is not dynamic at all: it only raises theta.
  named_rope: $(rope_config.rope_type or rope_config.type
    or ('default' if rope_config.factor in [null, 1] else 'unnamed'))
  ntk_alpha: $(named_rope == 'dynamic' and rope_config.alpha)
  rope_type: $('default' if ntk_alpha else named_rope)
  theta: $((rope_config.rope_theta or rope_parameters.rope_theta or rope_theta)
    * (ntk_alpha or 1) ** (head_dim / (head_dim - 2)))

ops:
  attention: {op: norm_after_rope_attention, qk_norm: {eps: $rms_norm_eps}}

checkpoint: hunyuan
