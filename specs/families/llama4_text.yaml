# Also the text part of the multimodal model.
match: {model_type: [llama4_text, llama4]}
extends: decoder

defaults:
  vocab_size: 202048
  hidden_size: 5120
  intermediate_size: 8192
  intermediate_size_mlp: 16384
  num_hidden_layers: 48
  num_attention_heads: 40
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 131072
  rms_norm_eps: 1e-5
  rope_theta: 5e5
  no_rope_layers: null
  no_rope_layer_interval: 4
  attention_chunk_size: 8192
  use_qk_norm: true
  attn_temperature_tuning: true
  attn_scale: 0.1
  floor_scale: 8192
  num_local_experts: 16
  num_experts_per_tok: 1
  moe_layers: null
  interleave_moe_layer_step: 1

harmless:
  - for_llm_compressor
  - $('no_rope_layer_interval' if no_rope_layers else null)
  - $(null if moe_layers is null else 'interleave_moe_layer_step')
  - $('intermediate_size_mlp' if interleave_moe_layer_step == 1 else null)
  - $(null if attn_temperature_tuning else '*_scale')

let:
  # Despite its name, `no_rope_layers` has a 1 for each layer that does rotate.
  rotated: $(no_rope_layers[layer] if no_rope_layers else (layer + 1) % no_rope_layer_interval != 0)
  normed: $(rotated and use_qk_norm)
  is_chunked: {chunked_attention: true, full_attention: false}
  chunked: $(is_chunked[layer_types[layer]] if layer_types else rotated)
  mixer: $('tempered' if attn_temperature_tuning and not rotated else 'attention')
  routed: $((layer + 1) % interleave_moe_layer_step == 0 if moe_layers is null else layer in moe_layers)
  rope_pairs: adjacent
  qk_norm: {eps: $rms_norm_eps, weight: false}

define:
  # A routing weight multiplies an expert's input, not its output.
  input_scaled_moe:
    fields: {experts: required, width: required, activation: required, top_k: required}
    equations:
      router: route(linear(x, experts), top_k=top_k, score='sigmoid', renormalize=false)
      out: experts(x, router, width, activation, scale_input=true)

ops:
  attention:
    # The norm follows the rotation. Having no weight, it may as well come first, unless the rope has a magnitude.
    op: $('norm_after_rope_attention' if normed and rope_type in ['yarn', 'longrope'] else 'attention')
    head_dim: $(head_dim or hidden_size // num_attention_heads)
    rope: $(rope if rotated else null)
    qk_norm: $(qk_norm if normed else null)
    chunk: $(attention_chunk_size if chunked else null)
  tempered:
    op: tempered_attention
    as: attention
    heads: $num_attention_heads
    kv_heads: $num_key_value_heads
    head_dim: $(head_dim or hidden_size // num_attention_heads)
    bias: $attention_bias
    chunk: $(attention_chunk_size if chunked else null)
    growth: $attn_scale
    period: $floor_scale
    offset: 1
  mlp: {width: $intermediate_size_mlp}
  experts: {op: input_scaled_moe, top_k: $num_experts_per_tok}
  shared_expert: {like: mlp, width: $intermediate_size}

layer_types:
  dense: [residual: [attention_norm, $mixer], residual: [mlp_norm, mlp]]
  sparse: [residual: [attention_norm, $mixer], residual: [experts_norm, sum: [experts, shared_expert]]]

checkpoint: llama4
