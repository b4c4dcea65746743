match: {model_type: opt}
extends: decoder

defaults:
  vocab_size: 50272
  hidden_size: 768
  word_embed_proj_dim: $hidden_size
  ffn_dim: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 2048
  activation_function: relu
  enable_bias: true
  layer_norm_elementwise_affine: true
  do_layer_norm_before: true
  _remove_final_layer_norm: false
  tie_word_embeddings: true

harmless:
  # Training, and a default for generation.
  - layerdrop
  - prefix
  - $(null if do_layer_norm_before else '_remove_final_layer_norm')

let:
  head_dim: $(hidden_size // num_attention_heads)
  hidden_act: $activation_function
  projected: $(word_embed_proj_dim != hidden_size)
  layer_type: $('dense' if do_layer_norm_before else 'post_norm')

define:
  projection:
    fields: {width: required}
    equations:
      out: linear(x, width)

ops:
  attention_norm:
    op: layer_norm
    eps: 1e-5
    weight: $layer_norm_elementwise_affine
    bias: $layer_norm_elementwise_affine
  attention: {kv_heads: null, bias: $enable_bias, rope: null}
  mlp: {width: $ffn_dim, activation: $activation, bias: $enable_bias}
  project_in: {op: projection, width: $hidden_size}
  project_out: {op: projection, width: $word_embed_proj_dim}

layer_types:
  post_norm: [residual: [attention], attention_norm, residual: [mlp], mlp_norm]

input:
  - {op: embedding, width: $(word_embed_proj_dim if projected else null)}
  - $('project_in' if projected else null)
  - {op: learned_positions}
output:
  - $('final_norm' if do_layer_norm_before and not _remove_final_layer_norm else null)
  - $('project_out' if projected else null)
  - {op: lm_head, tied: $tie_word_embeddings}
checkpoint: opt
