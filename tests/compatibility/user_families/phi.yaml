match: {model_type: phi}
version: 1

defaults:
  num_key_value_heads: $num_attention_heads
  qk_layernorm: false
  rope_scaling: null
  rope_parameters: {rope_theta: $rope_theta, partial_rotary_factor: $partial_rotary_factor}

let:
  head_dim: $(hidden_size // num_attention_heads)
  layer_norm: {op: layer_norm, eps: $layer_norm_eps, bias: true}
  rope_type: $(rope_parameters.rope_type or 'default')

# What the file does not express must be refused, or the model would be wrong in silence.
supports:
  hidden_act: [gelu_new]
  rope_type: [default]
  rope_scaling: [null]

hidden: $hidden_size
vocab: $vocab_size
context: $max_position_embeddings

ops:
  norm: $layer_norm
  attention:
    op: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: true
    qk_norm: $(layer_norm if qk_layernorm else null)
    rope:
      theta: $(rope_parameters['rope_theta'])
      dims: $(int(head_dim * rope_parameters['partial_rotary_factor']))
  mlp: {op: mlp, width: $intermediate_size, activation: gelu_tanh, bias: true}

layer_types:
  parallel: [residual: [norm, sum: [attention, mlp]]]

input: [{op: embedding}]
layers: {type: parallel, count: $num_hidden_layers}
output: [norm, {op: lm_head, bias: true}]
checkpoint:
  extends: llama
  tensors:
    layers.{layer}.norm: model.layers.{layer}.input_layernorm
    layers.{layer}.attention.out: model.layers.{layer}.self_attn.dense
    layers.{layer}.attention.q_norm: model.layers.{layer}.self_attn.q_layernorm
    layers.{layer}.attention.k_norm: model.layers.{layer}.self_attn.k_layernorm
    layers.{layer}.mlp.up: model.layers.{layer}.mlp.fc1
    layers.{layer}.mlp.down: model.layers.{layer}.mlp.fc2
    output.norm: model.final_layernorm
