# The config in the `original/` folder of OpenAI's repositories, which has no `model_type`.
match: {keys: [num_experts, experts_per_token]}
extends: gpt_oss

defaults:
  initial_context_length: 4096
  rope_scaling_factor: 32
  rope_ntk_alpha: 1
  rope_ntk_beta: 32
  max_position_embeddings: $(int(initial_context_length * max(rope_scaling_factor, 1)))
  quantization_config: {quant_method: mxfp4}

let:
  published_rope:
    rope_type: $('yarn' if rope_scaling_factor > 1 else 'default')
    factor: $rope_scaling_factor
    original_max_position_embeddings: $initial_context_length
    beta_fast: $rope_ntk_beta
    beta_slow: $rope_ntk_alpha
    truncate: false
