match: {model_type: falcon}
extends: decoder

defaults:
  vocab_size: 65024
  hidden_size: 4544
  n_embed: $hidden_size
  ffn_hidden_size: $(4 * n_embed)
  num_hidden_layers: 32
  num_attention_heads: 71
  num_kv_heads: $num_attention_heads
  max_position_embeddings: 2048
  layer_norm_epsilon: 1e-5
  bias: false
  tie_word_embeddings: true
  alibi: false
  multi_query: true
  parallel_attn: true
  new_decoder_architecture: false
  num_ln_in_parallel_attn: $(2 if new_decoder_architecture else 1)
  apply_residual_connection_post_layernorm: false

supports:
  alibi: [false, null]
  apply_residual_connection_post_layernorm: [false]

harmless:
  # Both follow from other keys.
  - num_key_value_heads
  - ff_factor
  - $('multi_query' if new_decoder_architecture else 'num_kv_heads' if multi_query else null)

let:
  head_dim: $(n_embed // num_attention_heads)
  num_key_value_heads: $(num_kv_heads if new_decoder_architecture or not multi_query else 1)
  # `decoder` has an `activation` of its own, which hides the config's.
  hidden_act: $(config.activation or 'gelu')
  layer_type: $('dense' if not parallel_attn else 'two_norms' if num_ln_in_parallel_attn == 2 else 'one_norm')
  # A save takes a rule's first name, and these norms have others.
  with_two_norms:
    extends: falcon
    tensors:
      layers.{layer}.attention_norm: transformer.h.{layer}.ln_attn
      layers.{layer}.mlp_norm: transformer.h.{layer}.ln_mlp

hidden: $n_embed

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_epsilon, bias: true}
  attention: {bias: $bias}
  mlp: {width: $ffn_hidden_size, activation: $activation, bias: $bias}

layer_types:
  one_norm: [residual: [attention_norm, sum: [attention, mlp]]]
  two_norms: [residual: [sum: [[attention_norm, attention], [mlp_norm, mlp]]]]

checkpoint: $(with_two_norms if layer_type == 'two_norms' else 'falcon')
