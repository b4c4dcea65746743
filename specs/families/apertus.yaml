match: {model_type: apertus}
extends: decoder

defaults:
  vocab_size: 131072
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 65536
  hidden_act: xielu
  rms_norm_eps: 1e-5
  rope_theta: 12e6
  qk_norm: true
  post_norm: false
  mlp_bias: false

# The publisher's config has these. transformers ignores them, and implements one value of each.
supports:
  qk_norm: [true]
  post_norm: [false]
  mlp_bias: [false]

let:
  rope_config: $(rope_scaling or rope_parameters or published_rope)
  published_rope: {rope_type: llama3, rope_theta: 12e6, factor: 8, original_max_position_embeddings: 8192}

define:
  # The activation xIELU is a parabola above zero and an exponential below. Checkpoints hold its four numbers.
  xielu_mlp:
    fields: {width: required}
    equations:
      up: linear(x, width)
      beta: param('beta', init=0.5)
      above: softplus(param('alpha_p', 1)) * up * up
      below: (beta + softplus(param('alpha_n', 1))) * (expm1(min(up, param('eps'))) - up)
      down: linear(where(up > 0, above, below) + beta * up, hidden)

ops:
  attention: {qk_norm: {eps: $rms_norm_eps}}
  mlp: {activation: $activation}
  xielu: {op: xielu_mlp, as: mlp, width: $intermediate_size}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, $('xielu' if hidden_act == 'xielu' else 'mlp')]]

checkpoint: apertus
