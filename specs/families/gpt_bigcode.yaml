match: {model_type: gpt_bigcode}
extends: gpt2

defaults:
  vocab_size: 50257
  n_embd: 768
  n_layer: 12
  n_head: 12
  multi_query: true

harmless:
  # It follows from `multi_query`.
  - num_key_value_heads
  # These change only rounding, or how the publisher's own code runs the model.
  - "*attention_softmax_in_fp32"
  - inference_runner
  - validate_runner_input
  - pre_allocate_kv_cache
  - pad_key_length
  - max_batch_size
  - max_sequence_length

ops:
  attention: {kv_heads: $(1 if multi_query else null), scale: $score_scale}

checkpoint: gpt-bigcode
