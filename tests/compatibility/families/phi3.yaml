match: {model_type: phi3}
extends: decoder

defaults:
  max_position_embeddings: 4096
  original_max_position_embeddings: 4096
  rms_norm_eps: 1e-5

supports:
  partial_rotary: null

let:
  attention_bias: false
  windowed: $(sliding_window is not null)
  # Early configs have two other names for LongRoPE.
  named_rope: $(rope_config.rope_type or rope_config.type or 'default')
  rope_type: $('longrope' if named_rope in ['su', 'yarn'] else named_rope)

checkpoint: phi3
