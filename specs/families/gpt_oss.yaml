match: {model_type: gpt_oss}
extends: decoder

defaults:
  head_dim: 64
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  attention_bias: true
  sliding_window: 128
  layer_types: null
  num_local_experts: $num_experts
  num_experts_per_tok: 4
  swiglu_alpha: 1.702
  swiglu_limit: 7
  rope_theta: 150000

supports:
  quant_method: [null, mxfp4]

let:
  rope_config: $(rope_scaling or rope_parameters or published_rope)
  published_rope: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096, truncate: false}
  type_names: {sliding_attention: sliding, full_attention: full}

ops:
  attention: {sinks: true}
  local: {like: attention, as: attention, window: $sliding_window}
  experts:
    op: moe
    experts: $num_local_experts
    width: $intermediate_size
    bias: true
    format: $(quant_method or 'dense')
    router: {top_k: $num_experts_per_tok, bias: true}
    activation: {kind: swiglu, alpha: $swiglu_alpha, clamp: $swiglu_limit, up_offset: 1}

layer_types:
  sliding: [residual: [attention_norm, local], residual: [experts_norm, experts]]
  full: [residual: [attention_norm, attention], residual: [experts_norm, experts]]

layers:
  count: $num_hidden_layers
  type: $(type_names[layer_types[layer]] if layer_types else 'full' if layer % 2 else 'sliding')
checkpoint: gpt-oss
