# What families share: the conventions of a transformers config.json, and a pre-norm decoder to amend.
version: 1

defaults:
  num_key_value_heads: $num_attention_heads
  head_dim: $(hidden_size // num_attention_heads)
  hidden_act: silu
  rms_norm_eps: 1e-6
  attention_bias: false
  mlp_bias: false
  tie_word_embeddings: false
  rope_theta: 10000
  rope_scaling: null
  rope_parameters: null
  original_max_position_embeddings: null
  quantization_config: null

supports:
  rope_type: [default, linear, llama3, yarn, longrope]
  quant_method: [null]

let:
  # MLX describes its quantisation without naming a method.
  quant_method: $(quantization_config and (quantization_config.quant_method or 'unnamed') or null)

  activations: {silu: silu, swish: silu, relu: relu, relu2: relu2, gelu: gelu, gelu_python: gelu,
    gelu_new: gelu_tanh, gelu_fast: gelu_tanh, gelu_pytorch_tanh: gelu_tanh}
  gated_kinds: {silu: swiglu, gelu: geglu, gelu_tanh: geglu_tanh, relu: reglu, relu2: reglu2}
  activation: $(activations[hidden_act])
  gated_activation: $(gated_kinds[activation])

  rope_config: $(rope_scaling or rope_parameters)
  rope_type: $(rope_config.rope_type or rope_config.type or 'default')
  rope_fraction: 1
  rope_original: $(original_max_position_embeddings or rope_config.original_max_position_embeddings
    or max_position_embeddings)
  rope_factor: $(rope_config.factor or max_position_embeddings / rope_original)
  rope:
    theta: $(rope_config.rope_theta or rope_theta)
    dims: $(int(head_dim * rope_fraction) if rope_fraction != 1 else null)
    linear: $(linear if rope_type == 'linear' else null)
    llama3: $(llama3 if rope_type == 'llama3' else null)
    yarn: $(yarn if rope_type == 'yarn' else null)
    longrope: $(longrope if rope_type == 'longrope' else null)
  linear:
    factor: $(rope_config['factor'])
  llama3:
    factor: $(rope_config['factor'])
    original_context: $rope_original
    low_freq_factor: $(rope_config.low_freq_factor)
    high_freq_factor: $(rope_config.high_freq_factor)
  yarn:
    factor: $rope_factor
    original_context: $rope_original
    beta_fast: $(rope_config.beta_fast or null)
    beta_slow: $(rope_config.beta_slow or null)
    truncate: $(rope_config.truncate)
    magnitude: $(rope_config.attention_factor or (1 if rope_factor <= 1 else yarn_mscale_ratio))
  yarn_mscale_ratio: $((10 + rope_config.mscale * log(rope_factor))
    / (10 + rope_config.mscale_all_dim * log(rope_factor))
    if rope_config.mscale and rope_config.mscale_all_dim else null)
  longrope:
    short_factors: $(rope_config['short_factor'])
    long_factors: $(rope_config['long_factor'])
    original_context: $rope_original
    magnitude: $(rope_config.attention_factor or sqrt(1 + log(max(rope_factor, 1)) / log(rope_original)))

hidden: $hidden_size
vocab: $vocab_size
context: $max_position_embeddings

ops:
  attention_norm: {op: rms_norm, eps: $rms_norm_eps}
  mlp_norm: {like: attention_norm}
  experts_norm: {like: attention_norm}
  final_norm: {like: attention_norm}
  attention:
    op: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $head_dim
    bias: $attention_bias
    rope: $rope
  mlp: {op: mlp, width: $intermediate_size, activation: $gated_activation, bias: $mlp_bias}

layer_types:
  dense: [residual: [attention_norm, attention], residual: [mlp_norm, mlp]]

input: [{op: embedding}]
layers: {type: dense, count: $num_hidden_layers}
output: [final_norm, {op: lm_head, tied: $tie_word_embeddings}]
